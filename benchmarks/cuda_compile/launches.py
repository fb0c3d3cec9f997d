"""Count kernels and copies in XLA's list of *thunks*, which are what its runtime executes."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

# These group other thunks or order them, and launch nothing themselves.
_GROUPS = {"CommandBuffer", "Sequential", "AsyncStart", "AsyncDone", "DynamicSliceFusion"}


@dataclass
class Block:
    """This is a whole program, one turn of a loop, or all the branches of a conditional."""

    kind: str = "Program"
    turns: int | None = 1
    """If XLA does not know it, the GPU waits for the host before each turn."""
    own: int = 0
    inner: list["Block"] = field(default_factory=list)

    @property
    def launches(self) -> int:
        """A loop of unknown length counts once."""
        return self.own + sum((each.turns or 1) * each.launches for each in self.inner)

    @property
    def waits(self) -> int:
        """These are at least as many as its conditionals and its loops of unknown length."""
        return sum(each.turns * each.waits if each.turns else 1 + each.waits for each in self.inner)

    @property
    def largest_loop(self) -> "Block":
        loops = (each for each in self.inner if each.kind == "While")
        return max(loops, key=lambda each: each.launches)


def parse(thunks: str, hlo: str) -> Block:
    """Read XLA's dump. The lengths of loops are in the scheduled HLO, which has the same order."""
    lengths, program = _lengths(hlo), Block()
    stack, is_skipped = [(-1, program)], False
    # The first thunk of a sequence stands on the sequence's own line.
    for line in re.sub(r"(kSequential +\[.*?\]) (?= +\d+: k)", "\\1\n", thunks).splitlines():
        if line.strip() in ("condition:", "body:"):
            # The condition of a loop of known length never runs.
            is_skipped = line.strip() == "condition:" and stack[-1][1].turns is not None
        elif (found := re.match(r"( *)\d+: k(\w+)", line)) and not is_skipped:
            depth, kind = len(found[1]), found[2]
            while depth <= stack[-1][0]:
                stack.pop()
            if kind in ("While", "Conditional"):
                stack[-1][1].inner.append(Block(kind, next(lengths) if kind == "While" else None))
                stack.append((depth, stack[-1][1].inner[-1]))
            else:
                stack[-1][1].own += kind not in _GROUPS
    return program


def _lengths(hlo: str) -> Iterator[int | None]:
    bodies = dict(re.findall(r"^(ENTRY|%\S+) [^\n]*\{\n(.*?)^\}", hlo, re.MULTILINE | re.DOTALL))

    def within(name: str) -> Iterator[int | None]:
        for line in bodies[name].splitlines():
            if " while(" in line:
                known = re.search(r'"known_trip_count":\{"n":"(\d+)', line)
                yield int(known[1]) if known else None
            called = re.findall(r"(?:condition|body|branch_computations)=(\{.*?\}|[^,]+)", line)
            for each in re.findall(r"%[\w.-]+", " ".join(called)):
                yield from within(each)

    return within("ENTRY")
