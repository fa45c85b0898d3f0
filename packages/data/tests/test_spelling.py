import pytest

from quakecd.codec import Codec, Status
from quakecd.data.spelling import decode_file


@pytest.mark.parametrize("between", ["\n", "\r\n", "\r", "\f", "\u2028"])
def test_a_file_decodes_as_its_text_does(between, tmp_path):
    text, codec = f"<seg><FG>{between}<BG>\n</seg>", Codec(64, 32)
    (tmp_path / "answer.txt").write_bytes(text.encode())
    status = decode_file(tmp_path / "answer.txt", (64, 32), tmp_path / "mask.png", 8, False)["status"]
    assert Status[status] == codec.decode(codec.from_text(text))[1]
    assert (status == "VALID") == ("\n" in between)
