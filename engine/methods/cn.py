"""Cosine normalisation."""

from dataclasses import dataclass

from fastgcil.engine.methods.er import ER
from fastgcil.engine.models.heads import CosineHead, Head


@dataclass(frozen=True)
class CN(ER):
    """Exemplar replay with the cosine head of Hou et al. (2019)."""

    name: str = "cn"
    head: type[Head] = CosineHead
