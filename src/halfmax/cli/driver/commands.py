"""Parsing MIOpenDriver's arguments, from a command line or from an application's log."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_args

from halfmax.core.formats import BFLOAT16, FLOAT16, FLOAT32, Format

FORMATS = {"softmax": FLOAT32, "softmaxfp16": FLOAT16, "softmaxbfp16": BFLOAT16}

_LOGGED = re.compile(r"MIOpenDriver(?:\.exe)?\"?\s+(softmax.*)")


class Flag(NamedTuple):
    short: str
    convert: Callable[[str], Any]
    is_valid: Callable[[Any], bool]
    meaning: str


def _size(short: str) -> Flag:
    return Flag(short, int, lambda value: value > 0, "a positive integer")


def _choice(short: str, *meanings: str) -> Flag:
    listed = ", ".join(f"{number} ({meaning})" for number, meaning in enumerate(meanings))
    return Flag(short, int, lambda value: 0 <= value < len(meanings), listed)


@dataclass(frozen=True)
class Command:
    """After the format, the fields are MIOpenDriver's long flags."""

    stored: Format
    forw: Annotated[int, _choice("-F", "both directions", "forward", "backward")] = 0
    batchsize: Annotated[int, _size("-n")] = 100
    in_channels: Annotated[int, _size("-c")] = 3
    in_h: Annotated[int, _size("-H")] = 32
    in_w: Annotated[int, _size("-W")] = 32
    alpha: Annotated[float, Flag("-A", float, math.isfinite, "a finite number")] = 1.0
    beta: Annotated[float, Flag("-B", float, math.isfinite, "a finite number")] = 0.0
    algorithm: Annotated[int, _choice("-a", "fast", "accurate", "log")] = 1
    mode: Annotated[int, _choice("-m", "over C, H and W", "over C")] = 1
    iter: Annotated[int, Flag("-i", int, lambda value: 0 < value <= 10**7, "an integer from 1 to 10,000,000")] = 10
    verify: Annotated[int, _choice("-V", "off", "on")] = 1
    time: Annotated[int, _choice("-t", "off", "on")] = 0
    wall: Annotated[int, _choice("-w", "off", "on")] = 0
    layout: Annotated[str, Flag("-L", str, lambda value: value in ("NCHW", "NHWC"), "NCHW or NHWC")] = "NCHW"

    @property
    def shape(self) -> tuple[int, int, int]:
        """The data in memory order, with the reduced axes as the middle one."""
        pixels = self.in_h * self.in_w
        if self.mode == 0:
            return self.batchsize, self.in_channels * pixels, 1
        if self.layout == "NHWC":
            return self.batchsize * pixels, self.in_channels, 1
        return self.batchsize, self.in_channels, pixels


FLAGS: dict[str, Flag] = {name: get_args(hint)[1] for name, hint in Command.__annotations__.items() if name != "stored"}
_NAMES = {word: name for name, flag in FLAGS.items() for word in (flag.short, f"--{name}")}


def parse(words: Sequence[str]) -> Command:
    if not words or words[0] not in FORMATS:
        found = repr(words[0]) if words else "missing"
        raise ValueError(f"the first word is {found}; accepted: {', '.join(FORMATS)}")
    return Command(FORMATS[words[0]], **parse_flags(words[1:]))


def parse_flags(words: Sequence[str]) -> dict[str, Any]:
    values, remaining = {}, iter(words)
    for word in remaining:
        if word not in _NAMES:
            raise ValueError(f"{word!r} is not a flag; accepted: {' '.join(flag.short for flag in FLAGS.values())}")
        flag, text = FLAGS[_NAMES[word]], next(remaining, None)
        try:
            value = flag.convert(text or "")
        except ValueError:
            value = None
        if value is None or not flag.is_valid(value):
            raise ValueError(
                f"{word} is {'missing its value' if text is None else repr(text)}; accepted: {flag.meaning}"
            )
        values[_NAMES[word]] = value
    return values


def read_log(path: Path) -> dict[Command, str]:
    """Each distinct softmax call in a log, with its words. Other lines are passed over."""
    calls: dict[Command, str] = {}
    with path.open(encoding="utf-8", errors="replace") as log:
        for number, line in enumerate(log, 1):
            if logged := _LOGGED.search(line):
                words = logged[1].split()
                try:
                    calls.setdefault(parse(words), " ".join(words))
                except ValueError as error:
                    raise ValueError(f"{path}, line {number}: {error}") from None
    if not calls:
        raise ValueError(
            f"{path} has no 'MIOpenDriver softmax' line; it must be UTF-8 text, logged with MIOPEN_ENABLE_LOGGING_CMD=1"
        )
    return calls
