"""Holds examples/verl_grpo.py to verl's source. verl needs GPUs, so it is read and not run.

uv run tools/reference/check_verl.py FOLDER_WITH_VERL
"""

import ast
import asyncio
import functools
import inspect
import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import yaml

LOOP = "verl.experimental.agent_loop.single_turn_agent_loop"


class Loop:
    async def run(self, sampling_params: dict[str, Any], **row: Any) -> dict[str, Any]:
        return sampling_params


def calls(path: Path, name: str) -> list[ast.Call]:
    nodes = ast.walk(ast.parse(path.read_text()))
    return [node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) == name]


def main(folder: Path) -> None:
    stand_ins: dict[str, Any] = {
        LOOP: SimpleNamespace(SingleTurnAgentLoop=Loop),
        "vllm.sampling_params": SimpleNamespace(StructuredOutputsParams=dict),
    }
    sys.modules.update(stand_ins)
    example, verl = runpy.run_path(str(Path(__file__).parents[2] / "examples/verl_grpo.py")), folder / "verl"

    mask, codec = np.zeros((256, 256), bool), example["CODEC"]
    mask[:8, :4] = True
    given = {"solution_str": codec.to_text(codec.encode(mask)), "ground_truth": example["pack"](mask)}
    scoring = calls(verl / "experimental/reward_loop/reward_manager/naive.py", "self.compute_score")
    assert scoring
    for call in scoring:
        score = example["compute_score"](**{it.arg: given.get(it.arg) for it in call.keywords if it.arg})
        np.testing.assert_allclose(score, 1 / 1.3, rtol=1e-6)

    # The dict that the example's loop is given reaches vLLM's SamplingParams.
    (run,) = calls(verl / "experimental/agent_loop/agent_loop.py", "agent_loop.run")
    inspect.signature(example["QuadtreeLoop"]().run).bind(*run.args)
    (generate,) = calls(folder / f"{LOOP.replace('.', '/')}.py", "self.server_manager.generate")
    assert "sampling_params=sampling_params" in ast.unparse(generate)
    server = verl / "workers/rollout/vllm_rollout/vllm_async_server.py"
    assert any("**sampling_params" in ast.unparse(call) for call in calls(server, "SamplingParams"))
    sent = asyncio.run(example["QuadtreeLoop"]().run({"temperature": 1.0}, raw_prompt=[]))
    assert sent == {"temperature": 1.0, "structured_outputs": {"grammar": example["GRAMMAR"]}}

    config = yaml.safe_load((verl / "trainer/config/_generated_ppo_trainer.yaml").read_text())
    for key in re.findall(r"^    ([\w.]+)=", example["__doc__"], re.MULTILINE):
        functools.reduce(dict.__getitem__, key.split("."), config)
    print("examples/verl_grpo.py fits verl's source.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
