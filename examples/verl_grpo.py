"""The mask reward and the mask's grammar in verl's GRPO, with vLLM rollouts.

Store `pack(mask)` as each row's `reward_model.ground_truth`. Put this folder on PYTHONPATH, set JAX_PLATFORMS=cpu, save

    - {name: quadtree, _target_: verl_grpo.QuadtreeLoop}

as loops.yaml, and add to verl's command:

    reward.custom_reward_function.path=verl_grpo.py
    actor_rollout_ref.rollout.agent.agent_loop_config_path=loops.yaml
    actor_rollout_ref.rollout.agent.default_agent_loop=quadtree
"""

from typing import Any

import numpy as np
from verl.experimental.agent_loop.single_turn_agent_loop import SingleTurnAgentLoop
from vllm.sampling_params import StructuredOutputsParams

from quakecd.codec import Codec, gbnf, text_reward

CODEC = Codec(256, 256)
GRAMMAR = gbnf(CODEC, ("<think>", "</think>"))


def pack(mask: np.ndarray) -> str:
    """Of bool[256, 256]. The reward counts the true pixels, so they are stored whole."""
    return np.packbits(mask).tobytes().hex()


def compute_score(solution_str: str, ground_truth: str, **_: Any) -> float:
    mask = np.unpackbits(np.frombuffer(bytes.fromhex(ground_truth), np.uint8))
    return text_reward(CODEC, solution_str, mask.reshape(CODEC.height, CODEC.width))


class QuadtreeLoop(SingleTurnAgentLoop):
    async def run(self, sampling_params: dict[str, Any], **row: Any) -> Any:
        constrained = sampling_params | {"structured_outputs": StructuredOutputsParams(grammar=GRAMMAR)}
        return await super().run(constrained, **row)
