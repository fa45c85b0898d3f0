"""The ranges of numbers that a recipe may give."""

from typing import Annotated

from pydantic import Field

type Share = Annotated[float, Field(ge=0, le=1)]
type Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
type Weight = Annotated[float, Field(ge=0, allow_inf_nan=False)]
type Count = Annotated[int, Field(ge=1, strict=True)]
