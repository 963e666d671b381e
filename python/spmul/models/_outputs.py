"""What a model gives for a batch, and how far that is from what another model gives."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from spmul.models._pruning.blocks import Batch
from spmul.models._pruning.calls import refusing
from spmul.models._source import reading

# A batch's logits would be larger than all its other activations together, so they are made this many at a time.
_LOGITS_AT_ONCE = {"cuda": 1 << 27, "cpu": 1 << 23}
_POOLINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "cls": lambda states: states[:, 0],
    "lasttoken": lambda states: states[:, -1],
    "max": lambda states: states.amax(1),
    "mean": lambda states: states.mean(1),
}
# Finding each embedding's nearest neighbour takes time in the square of their number.
_MOST_NEIGHBOURS = 4096


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """A model's outputs beside the original's, as means over the tokens or the samples."""

    divergence: float
    """The Kullback-Leibler divergence from the original's probabilities, in nats; 1 - `cosine`; or a score's
    squared error."""
    agreement: float
    """How often the likeliest token or class, an embedding's nearest neighbour or two scores' order is the same."""
    cosine: float | None = None
    """The cosine between the two embeddings, for a model that predicts neither tokens nor classes."""


def pooling_of(folder: Path) -> str:
    """How sentence-transformers makes one embedding of a text's states. Any other model takes their mean."""
    for path in sorted(folder.glob("*_Pooling/config.json")):
        with reading("pooling config", folder):
            config = json.loads(path.read_bytes())
            modes = [key for key, value in config.items() if value is True] + [config.get("pooling_mode")]
        return next((name for name in _POOLINGS if name in str(modes)), "mean")
    return "mean"


def _refusing(model: Any) -> contextlib.AbstractContextManager[None]:
    remedy = "expected a language model, a classifier or an embedding model"
    return refusing(f"{type(model).__name__} cannot run on text or images alone", remedy)


class Reader:
    """Runs a model up to its head, so that the logits can be made in chunks. Batches have no padding."""

    def __init__(self, model: Any, pooling: str = "mean") -> None:
        self.model, self._pool = model, _POOLINGS[pooling]
        self._options = {"use_cache": False} if getattr(model.config.get_text_config(), "use_cache", False) else {}
        self._head: Any = None
        self._scale, self._cap, self._vocabulary = 1.0, 0.0, 1
        self.gives_embeddings = self.gives_scores = False
        """These are known after the first batch."""
        if model.main_input_name == "input_ids":
            if not model.can_generate() and getattr(model.config, "pad_token_id", 0) is None:
                model.config.pad_token_id = -1  # A decoder that classifies refuses batches unless it has one.
            self._find_head()

    @torch.no_grad()
    def _find_head(self) -> None:
        """Some families scale their head's outputs, or cap them with tanh. Known outputs show which."""
        head, ramps, small, huge = self.model.get_output_embeddings(), [], 2.0**-10, 2.0**30

        def give_ramp(_: nn.Module, __: object, output: Tensor) -> Tensor:
            ramps.append(torch.linspace(-64, 64, output.shape[-1], device=output.device))
            ramps[0][0], ramps[0][1] = small, huge
            return ramps[0].expand_as(output).clone()

        if not isinstance(head, nn.Module):
            return
        with head.register_forward_hook(give_ramp), _refusing(self.model):
            output = self.model(torch.ones(1, 2, dtype=torch.long, device=self.model.device), **self._options)
        if len(ramps) == 1 and "logits" in output and output.logits.shape == (1, 2, len(ramps[0])):
            logits = output.logits[0, 0].float()
            self._scale = float(logits[0]) / small
            self._cap = float(logits[1]) if logits[1] < self._scale * huge / 2 else 0
            if torch.allclose(self._shaped(ramps[0]), logits, rtol=1e-3, atol=1e-3):
                self._head, self._vocabulary = head, len(logits)

    def _shaped(self, logits: Tensor) -> Tensor:
        if self._cap:
            return (logits * (self._scale / self._cap)).tanh() * self._cap
        return logits if self._scale == 1 else logits * self._scale

    def read(self, batch: Batch, blocks: Sequence[nn.Module] = ()) -> tuple[Tensor, list[Tensor]]:
        """A row of features for each prediction or embedding, and the outputs of `blocks`."""
        features: list[Tensor] = []
        states: list[Tensor] = []

        def keep_features(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
            features.append(args[0].flatten(0, -2))
            return args[0][..., :1, :].detach()

        def keep_states(_: nn.Module, __: object, output: Any) -> None:
            states.append(output if isinstance(output, Tensor) else output[0])

        with contextlib.ExitStack() as hooks:
            for block in blocks:
                hooks.enter_context(block.register_forward_hook(keep_states))
            if self._head is not None:
                hooks.enter_context(self._head.register_forward_pre_hook(keep_features))
            output = self.model(**{key: value.to(self.model.device) for key, value in batch.items()}, **self._options)
        return features[0] if features else self._features_of(output), states

    def _features_of(self, output: Any) -> Tensor:
        if "start_logits" in output:  # An answer's first and last token are two choices among the positions.
            return torch.cat([output.start_logits, output.end_logits])
        if "logits" in output:
            logits: Tensor = output.logits.movedim(1, -1) if output.logits.ndim == 4 else output.logits
            problem = getattr(self.model.config, "problem_type", None)
            if problem == "multi_label_classification":  # Each label is a choice of yes against no.
                return nn.functional.pad(logits.reshape(-1, 1), (0, 1))
            self.gives_scores = problem == "regression" or logits.shape[-1] == 1
            return logits.flatten(0, -2)
        self.gives_embeddings = True
        states = output[0].float()
        return states if states.ndim == 2 else self._pool(states.flatten(1, -2))

    def chunks(self, features: Tensor) -> tuple[Tensor, ...]:
        return torch.split(features, max(1, _LOGITS_AT_ONCE[features.device.type] // self._vocabulary))

    def finish(self, features: Tensor) -> Tensor:
        """The logits, or the embeddings, of some rows of features."""
        return features if self._head is None else self._shaped(self._head(features))

    @property
    def divergence(self) -> Callable[[Tensor, Tensor], Tensor]:
        """Of each row of finished features from the original's."""
        return _cosine_distance if self.gives_embeddings else _squared_error if self.gives_scores else kl_divergence


def kl_divergence(logits: Tensor, original: Tensor) -> Tensor:
    ours, theirs = logits.float().log_softmax(-1), original.float().log_softmax(-1)
    return (theirs.exp() * (theirs - ours)).sum(-1)


def _squared_error(scores: Tensor, original: Tensor) -> Tensor:
    return (scores.float() - original.float()).square().mean(-1)


def _cosine_distance(embeddings: Tensor, original: Tensor) -> Tensor:
    return 1 - torch.cosine_similarity(embeddings, original, dim=-1)


@torch.no_grad()
def compare(model: Reader, original: Reader, batches: Sequence[Batch]) -> Comparison:
    with _refusing(model.model):
        model.read({key: rows[:1] for key, rows in batches[0].items()})
    divergences, matches, embeddings = [], [], []
    for batch in batches:
        features, targets = (model.chunks(reader.read(batch)[0]) for reader in (model, original))
        for chunk, target in zip(features, targets, strict=True):
            ours, theirs = model.finish(chunk), original.finish(target)
            divergences.append(model.divergence(ours, theirs))
            if model.gives_embeddings or model.gives_scores:
                embeddings.append(torch.stack([ours, theirs]))
            else:
                matches.append(ours.argmax(-1) == theirs.argmax(-1))
    divergence = float(torch.cat(divergences).mean().clamp(min=0))
    if model.gives_scores:
        return Comparison(divergence=divergence, agreement=_order_agreement(torch.cat(embeddings, dim=1)))
    if embeddings:
        agreement = _neighbour_agreement(torch.cat(embeddings, dim=1))
        return Comparison(divergence=divergence, agreement=agreement, cosine=1 - divergence)
    return Comparison(divergence=divergence, agreement=float(torch.cat(matches).float().mean()))


def _order_agreement(scores: Tensor) -> float:
    """`scores` is [2, samples, outputs]."""
    scores = scores[:, :: -(-scores.shape[1] // _MOST_NEIGHBOURS), 0]
    first, second = torch.triu_indices(scores.shape[1], scores.shape[1], 1, device=scores.device)
    ours, theirs = (scores[:, first] - scores[:, second]).sign()
    return float((ours == theirs).float().mean()) if len(first) else 1.0


def _neighbour_agreement(embeddings: Tensor) -> float:
    """`embeddings` is [2, samples, width]."""
    units = nn.functional.normalize(embeddings[:, :: -(-embeddings.shape[1] // _MOST_NEIGHBOURS)], dim=-1)
    cosines = units @ units.mT
    cosines.diagonal(dim1=1, dim2=2).fill_(-2)
    ours, theirs = cosines.argmax(-1)
    return float((ours == theirs).float().mean())
