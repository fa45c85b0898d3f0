"""gcp-storage-emulator, mended so that an object keeps a last byte that is a carriage return.

gcsfs ends an upload with a bare line feed, and the emulator's e-mail parser takes the two for one line ending.
"""

from email.parser import BytesParser

from gcp_storage_emulator import __main__, server


class UploadParser(BytesParser):
    def parsebytes(self, text):
        content, _, boundary = text.rpartition(b"\n")
        is_from_gcsfs = b"\nContent-Type: application/json; charset=UTF-8\n\n" in content
        return super().parsebytes(content + b"\r\n" + boundary if is_from_gcsfs else text)


if __name__ == "__main__":
    server.BytesParser = UploadParser
    __main__.main()
