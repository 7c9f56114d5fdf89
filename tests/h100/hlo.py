"""Reads what a compiled program will cost a GPU out of XLA's text of it."""

import re
from typing import NamedTuple

_HEADER = re.compile(r"(?P<entry>ENTRY )?%(?P<name>\S+) \(.*\) -> .* \{")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%\S+ = (?P<result>.*?) (?P<operation>[a-z][a-z-]*)\(")
_LAUNCHES = {"fusion", "copy", "sort", "custom-call"}
# These only name, or pass on, an array that exists.
_HANDLES = {"parameter", "get-tuple-element", "tuple", "bitcast", "while", "conditional", "call"}
_TYPES = {"float32": "f32", "int32": "s32", "uint32": "u32", "uint8": "u8", "bool": "pred"}


class Instruction(NamedTuple):
    operation: str
    result: str
    text: str

    def callee(self, role):
        return re.search(rf"\b{role}=%([^\s,]+)", self.text)[1]

    @property
    def waits(self):
        """Whether the host must hear from the device before it can launch what follows."""
        if self.operation == "while":
            return "known_trip_count" not in self.text
        return self.operation == "conditional" or "python_gpu_callback" in self.text

    @property
    def launches(self):
        return self.operation in _LAUNCHES and not self.waits

    @property
    def is_the_tasks(self):
        return bool(re.search(r'op_name="[^"]*batchstudio\.(task|policy)', self.text))


class Module:
    def __init__(self, text):
        self.computations = {}
        for line in text.splitlines():
            if header := _HEADER.fullmatch(line):
                body = self.computations["entry" if header["entry"] else header["name"]] = []
            elif found := _INSTRUCTION.match(line):
                body.append(Instruction(found["operation"], found["result"], line))

    def whole(self, name="entry"):
        """Yields what runs whenever a computation does, which a branch or a `while` may not."""
        for each in self.computations[name]:
            yield each
            if each.operation == "while" and not each.waits:
                yield from self.whole(each.callee("body"))
            elif each.operation == "call":
                yield from self.whole(each.callee("to_apply"))

    def one_turn(self):
        """Yields what runs in every turn of the program's only outer loop, and that loop."""
        (loop,) = [each for each in self.computations["entry"] if each.operation == "while"]
        yield loop
        yield from self.whole(loop.callee("body"))

    def copies(self, blocks):
        """Returns the instructions, anywhere, that make a new array of a block's shape."""
        shapes = {(_TYPES[block.dtype.name], *sorted(block.shape)) for block in blocks}
        everything = [each for body in self.computations.values() for each in body]
        fused = {each.callee("calls") for each in everything if each.operation == "fusion"}
        return [
            each
            for name, body in self.computations.items()
            if name not in fused
            for each in body
            if each.operation not in _HANDLES
            and shapes & _shapes_in(each.result) - self._updated_in_place(each)
        ]

    def _updated_in_place(self, instruction):
        fusion = instruction.operation == "fusion"
        parts = self.computations[instruction.callee("calls")] if fusion else [instruction]
        updates = [each.result for each in parts if each.operation == "dynamic-update-slice"]
        return _shapes_in(" ".join(updates))


def _shapes_in(text):
    arrays = re.findall(r"(\w+)\[([\d,]+)\]", text)
    return {(kind, *sorted(map(int, sizes.split(",")))) for kind, sizes in arrays}
