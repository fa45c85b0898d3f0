"""Step 4, group relative policy optimisation (Shao et al. 2024), and its variants, as functions of arrays."""

from typing import Literal, get_args

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from quakecd.data.errors import InputError

Rewards = Float[Array, "prompts group"]
PerToken = Float[Array, "prompts group length"]
TokenMask = Bool[Array, "prompts group length"]
LossType = Literal["grpo", "dapo", "dr_grpo", "gspo"]


def group_advantages(rewards: Rewards, *, scaled: bool = True) -> Rewards:
    """`(R - mean) / (sample std + 1e-4)` within each group, or `R - mean`. A reward that is not finite gets 0.

    >>> group_advantages(jnp.array([[0.0, 0.5, 1.0]]), scaled=False).tolist()
    [[-0.5, 0.0, 0.5]]
    """
    finite = jnp.isfinite(rewards)
    # Exactly 0 in a tied group, whose mean could be off by a rounding.
    relative = rewards - rewards.max(-1, keepdims=True, where=finite, initial=-jnp.inf)
    relative = jnp.where(finite, relative, jnp.nan)
    unit = jnp.nanstd(relative, -1, ddof=1, keepdims=True) + 1e-4 if scaled else 1
    return jnp.nan_to_num((relative - jnp.nanmean(relative, -1, keepdims=True)) / unit)


def grpo_loss(
    log_probs: PerToken,
    old_log_probs: PerToken,
    advantages: Rewards,
    token_mask: TokenMask,
    *,
    reference_log_probs: PerToken | None = None,
    kl: float = 0.04,
    ratio_clip: float = 0.2,
    upper_clip: float | None = None,
    loss_type: LossType = "grpo",
    length: Float[ArrayLike, ""] | None = None,
) -> Float[Array, ""]:
    """`-min(r A, clip(r) A) + kl * KL` for each token, summed over an answer, over its length, averaged over answers.

    `r` is a token's probability over that which it was sampled with. It is clipped to `1 - ratio_clip` and
    `1 + upper_clip`, which defaults to `ratio_clip`. With no `reference_log_probs` there is no KL term.

    `grpo` divides by each answer's own length. So does `gspo` (Zheng et al. 2025), whose `r` is the geometric mean
    over the answer. `dapo` (Yu et al. 2025) and `dr_grpo` (Liu et al. 2025) divide by one `length` for all: by default
    the answers' mean length, and their padded length.

    >>> log_probs, token_mask = jnp.zeros((1, 2, 4)), jnp.array([[[1, 0, 0, 0], [1, 1, 1, 0]]], bool)
    >>> for loss_type in ("grpo", "dapo", "dr_grpo"):
    ...     print(grpo_loss(log_probs, log_probs, jnp.array([[1.0, -1.0]]), token_mask, loss_type=loss_type))
    0.0
    0.5
    0.25
    """
    if loss_type not in get_args(LossType):
        raise InputError(f"loss_type must be one of {', '.join(get_args(LossType))}, not {loss_type!r}.")
    ratio = importance_ratio(log_probs, old_log_probs, token_mask, loss_type)
    losses, _ = clipped_surrogate(ratio, advantages, ratio_clip, upper_clip)
    if reference_log_probs is not None:
        losses += kl * kl_estimate(log_probs, reference_log_probs)
    lengths = token_mask.sum(-1)
    if loss_type in ("grpo", "gspo"):
        return (losses.sum(-1, where=token_mask) / jnp.maximum(lengths, 1)).mean()
    if length is None:
        length = mean_length(token_mask) if loss_type == "dapo" else token_mask.shape[-1]
    return losses.sum(-1, where=token_mask).mean() / length


def mean_length(token_mask: TokenMask) -> Float[Array, ""]:
    """Never 0."""
    return jnp.maximum(token_mask.sum(), 1) / token_mask[..., 0].size


def importance_ratio(log_probs: PerToken, old_log_probs: PerToken, token_mask: TokenMask, loss_type: str) -> PerToken:
    log_ratio = jnp.where(token_mask, log_probs - old_log_probs, 0)
    if loss_type == "gspo":
        log_ratio = log_ratio.sum(-1, keepdims=True) / jnp.maximum(token_mask.sum(-1, keepdims=True), 1)
    return jnp.broadcast_to(jnp.exp(log_ratio), token_mask.shape)


def clipped_surrogate(
    ratio: PerToken, advantages: Rewards, lower: float, upper: float | None
) -> tuple[PerToken, TokenMask]:
    """Each token's `-min(r A, clip(r) A)`, and whether the clip decided it."""
    gain, clipped_gain = (r * advantages[..., None] for r in (ratio, ratio.clip(1 - lower, 1 + (upper or lower))))
    return -jnp.minimum(gain, clipped_gain), clipped_gain < gain


def kl_estimate(log_probs: PerToken, reference_log_probs: PerToken) -> PerToken:
    """Schulman's k3 estimate of the divergence from the reference. It is never negative."""
    gap = reference_log_probs - log_probs
    return jnp.expm1(gap) - gap
