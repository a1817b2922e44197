"""Goes through a script's statements as bash would, and notes each program that it would start.

Where a condition is not known, both branches are followed. What they set differently is unknown afterwards.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from tree_sitter import Node

from runner.core.errors import BadInput
from runner.engines.scripts import words
from runner.engines.scripts.commands import CommandEffect, Commands, Gone
from runner.engines.scripts.conditions import Status, holds, matches, negated
from runner.engines.scripts.state import State, merged
from runner.engines.scripts.syntax import faults, field, parse, parts, text_of
from runner.engines.scripts.unknowns import MARK, Unknown
from runner.engines.scripts.variables import Variables

MOST_STATEMENTS = 50_000
MOST_TURNS = 200
"""After so many, a `while` loop is taken to go on until something outside the script ends it."""
_PLACEHOLDER = re.compile(r"^([ \t]*(?:export )?(\w+)=)<[^>\n]*>.*", re.MULTILINE)
_QUOTED_COMMENT = re.compile(r"(?<=\s)`#[^`\n]*`")
"""The usual way to write a comment between continued lines."""
_RANGE = re.compile(r"\{(\d{1,4})\.\.(\d{1,4})\}")
Branch = Callable[[], object]


class Shell:
    def __init__(self, script: Path, given: Mapping[str, str]) -> None:
        """`given` is its environment."""
        self.variables = Variables(given, self._output)
        self.commands = Commands(self, script)
        self.where = str(script)
        self.line = 0
        """With `where`, of the statement that is being read. Inside a text that is run, of the one that runs it."""
        self.left: dict[str, list[State]] = defaultdict(list)
        """The states of the branches that have left by `break`, `continue` or `return`."""
        self._printed: list[str] = []
        self._given: str | None = None
        self._cause = Unknown("a condition")
        self._count, self._in_file = 0, True

    def run_text(self, text: str, where: str | None = None) -> Status:
        """`where` names the file that it is. Without one, it is a text that a command runs."""
        outer = self.where, self.line, self._in_file
        self.where, self._in_file = where or self.where, where is not None
        tree = parse(_PLACEHOLDER.sub(self._to_be_filled_in, _QUOTED_COMMENT.sub("", text)))
        for fault in faults(tree):
            self.line = fault.start_point.row + 1 if where else self.line
            raise self.fault("is not bash that can be read without running it")
        try:
            return self._all(parts(tree))
        finally:
            self.where, self.line, self._in_file = outer

    def fault(self, what: str) -> BadInput:
        return BadInput(f"Line {self.line} of {self.where} {what}.")

    def frame(self, kind: str, run: Branch) -> None:
        """Runs what a `break`, `continue` or `return` would leave."""
        outer, self.left[kind] = self.left[kind], []
        try:
            self._join([run], lambda: self.left[kind])
        finally:
            self.left[kind] = outer

    def subshell(self, run: Branch) -> None:
        """Only the files that it writes outlast it."""
        before, left, self.left = self.variables.state.copy(), self.left, defaultdict(list)
        try:
            run()
        except Gone:
            pass
        finally:
            before.files, self.variables.state, self.left = self.variables.state.files, before, left

    def run(self, node: Node) -> Status:
        self._count += 1
        self.line = node.start_point.row + 1 if self._in_file else self.line
        if self._count > MOST_STATEMENTS:
            raise self.fault(f"is reached after over {MOST_STATEMENTS:,} statements, which no launch needs")
        if not (reader := getattr(self, f"_{node.type}", None)):
            raise self.fault(f"has a {node.type.replace('_', ' ')}, which cannot be read without running it")
        if node.next_sibling and node.next_sibling.type == "&":
            self.subshell(partial(reader, node))
            return True
        status: Status = reader(node)
        return status

    def _to_be_filled_in(self, found: re.Match[str]) -> str:
        return found[1] + self.variables.unknowns.mark(Unknown(f"${found[2]}, which is yet to be filled in", found[2]))

    def _all(self, nodes: Sequence[Node]) -> Status:
        return [True, *map(self.run, nodes)][-1]

    def _join(self, branches: Sequence[Branch], others: Callable[[], list[State]] = list) -> None:
        before, ends = self.variables.state, []
        for branch in branches:
            self.variables.state = before.copy() if len(branches) > 1 else before
            try:
                branch()
                ends.append(self.variables.state)
            except Gone:
                continue
        if not (ends := ends + others()):
            raise Gone
        self.variables.state = merged(ends, self._cause, self.variables.unknowns)

    def _choose(self, status: Status, then: Callable[[], Status], otherwise: Callable[[], Status]) -> Status:
        if isinstance(status, bool):
            return (then if status else otherwise)()
        printed, outcomes = len(self._printed), list[Status]()

        def follow(branch: Callable[[], Status]) -> None:
            try:
                outcomes.append(branch())
            finally:
                self._cause = status

        self._join([partial(follow, then), partial(follow, otherwise)])
        if self._printed[printed:]:
            self._printed[printed:] = [self.variables.unknowns.derived(self.variables.unknowns.mark(status))]
        return outcomes[0] if len(set(outcomes)) == 1 else status

    def _captured(self, run: Branch) -> str:
        outer, self._printed = self._printed, []
        try:
            run()
            return "".join(self._printed)
        finally:
            self._printed = outer

    def _output(self, commands: str) -> str:
        return self._captured(lambda: self.subshell(lambda: self.run_text(commands))).rstrip("\n")

    def _fields(self, nodes: Sequence[Node]) -> list[str]:
        """tree-sitter may cut one word into several nodes."""
        ends = [None, *(node.end_byte for node in nodes)]
        raw = "".join(" " * (end != node.start_byte) + text_of(node) for node, end in zip(nodes, ends, strict=False))
        return words.fields(raw, self.variables)

    # One reader for each kind of statement, under the grammar's name for it.

    def _command(self, node: Node) -> Status:
        assigned = [child for child in parts(node) if child.type == "variable_assignment"]
        others = [child for child in parts(node) if child not in assigned and not child.type.endswith("_redirect")]
        argv, before = self._fields(others), self.variables.state.copy()
        self._all(assigned)
        lent = {text_of(child.child_by_field_name("name")) for child in assigned if argv}
        self.variables.state.exported |= lent
        outcome: CommandEffect = self.commands.run(argv, self._given)
        state = self.variables.state
        state.exported -= lent - before.exported
        for name in lent:
            state.variables.pop(name, None)
            state.variables |= {name: before.variables[name]} if name in before.variables else {}
        self._printed += [outcome.printed] * bool(outcome.printed)
        return outcome.status

    def _variable_assignment(self, node: Node) -> Status:
        target, _, raw = text_of(node).partition("=")
        name, variables = target.rstrip("+").partition("[")[0], self.variables
        if name == "IFS" and node.parent and node.parent.type != "command":
            raise self.fault("sets IFS, which changes how its words are split")
        had = variables.state.variables.get(name, ()) if target.endswith("+") else ()
        if "[" in target or re.match(r"\(\s*\[[^]]*\]=", raw):
            variables.state.variables[name] = (variables.unknowns.mark(Unknown(f"the items of ${name}")),)
        elif raw.startswith("("):
            variables.state.variables[name] = (*had, *words.fields(raw[1:-1], variables))
        elif name in variables.state.integers:
            variables.set(name, variables.arithmetic(f"{name} + ({raw})" if had else raw.strip("\"'")))
        else:
            variables.set(name, "".join(had[:1]) + words.joined(raw, variables))
        return True

    def _variable_assignments(self, node: Node) -> Status:
        return self._all(parts(node))

    def _declaration_command(self, node: Node) -> Status:
        keyword = text_of(node.children[0])
        options = "".join(text_of(child) for child in parts(node) if child.type == "word")
        for child in (child for child in parts(node) if child.type != "word"):
            names = {re.split(r"[+=[]", text_of(child))[0]}
            if keyword == "local":
                self.commands.make_local(*names, keeps_value=child.type == "variable_assignment")
            if "i" in options:
                self.variables.state.integers |= names
            if child.type == "variable_assignment":
                self.run(child)
            elif child.type != "variable_name":
                names = self.commands.declare(self._fields([child]))
            if keyword == "export" or "-x" in options:
                state = self.variables.state
                state.exported = state.exported - names if "n" in options else state.exported | names
        return True

    def _unset_command(self, node: Node) -> Status:
        self.variables.state.variables |= dict.fromkeys(self._fields(parts(node)), ())
        return True

    def _test_command(self, node: Node) -> Status:
        raw = text_of(node)
        if raw.startswith("(("):
            return self._is_true(raw[2:-2])
        if raw.startswith("[["):  # nothing in it is split, and a variable that is empty is still a word
            tokens = re.findall(r"""(?:"(?:\\.|[^"])*"|'[^']*'|\$\{[^}]*\}|\$\(.*?\)+|[^\s()])+|[()]""", raw[2:-2])
            test = [words.joined(token, self.variables) for token in tokens if token != "\\"]
            return holds(test, self.variables, patterns=True)
        return holds(words.fields(raw[1:-1], self.variables), self.variables, patterns=False)

    def _is_true(self, expression: str) -> Status:
        value = self.variables.arithmetic(expression)
        return self.variables.unknowns.whole(value) or value != "0"

    def _negated_command(self, node: Node) -> Status:
        return negated(self._all(parts(node)))

    def _compound_statement(self, node: Node) -> Status:
        raw = text_of(node)
        return self._is_true(raw[2:-2]) if raw.startswith("((") else self._all(parts(node))

    _do_group = _compound_statement

    def _subshell(self, node: Node) -> Status:
        self.subshell(lambda: self._all(parts(node)))
        return Unknown(f"how the commands on line {self.line} end")

    def _list(self, node: Node) -> Status:
        left, right = parts(node)
        status, goes_on = self.run(left), partial(self.run, right)
        if any(child.type == "&&" for child in node.children):
            return self._choose(status, goes_on, lambda: False)
        return self._choose(status, lambda: True, goes_on)

    def _pipeline(self, node: Node) -> Status:
        outer = self._given
        for stage in parts(node):
            self._given = self._captured(partial(self.subshell, partial(self.run, stage)))
        self._printed.append(self._given or "")
        self._given = outer
        return Unknown(f"how the commands on line {self.line} end")

    def _redirected_statement(self, node: Node) -> Status:
        redirects, outer = node.children_by_field_name("redirect") or parts(node)[1:], self._given
        piped: list[Node] = []
        for redirect in list(redirects):
            inner = {child.type: child for child in parts(redirect)}
            if redirect.type == "heredoc_redirect":
                body = text_of(inner.get("heredoc_body"))
                is_quoted = re.search(r"[\\'\"]", text_of(inner["heredoc_start"]))
                self._given = body if is_quoted else words.joined(body, self.variables, heredoc=True)
                redirects += redirect.children_by_field_name("redirect")
                piped += [child for child in parts(redirect) if child.type == "pipeline"]
            elif redirect.type == "herestring_redirect":
                self._given = " ".join(self._fields(parts(redirect))) + "\n"
        statuses: list[Status] = [True]
        bodies = [*node.children_by_field_name("body"), *piped]
        for body_node in bodies:
            self._given = self._captured(lambda: statuses.append(self.run(body_node)))  # noqa: B023 (called at once)
        printed, self._given = self._given or "", outer
        for redirect in (redirect for redirect in redirects if redirect.type == "file_redirect"):
            target, *strays = redirect.children_by_field_name("destination") or [redirect]
            if any(word.startswith("--") for word in self._fields(strays)):
                raise self.fault("has flags after a < or >. Put a redirection last, and fill in any <placeholder>")
            if sign := re.match(r"[1&]?(>>?)(?!&)", text_of(redirect)):
                path, files = self.commands.path_of("".join(self._fields([target]))), self.variables.state.files
                files[path], printed = files.get(path, "") * (sign[1] == ">>") + printed, ""
        self._printed += [printed] * bool(printed)
        return statuses[-1]

    def _if_statement(self, node: Node) -> Status:
        clauses = [child for child in node.children if child.type in ("elif_clause", "else_clause")]
        return self._clauses([node, *clauses])

    def _clauses(self, clauses: Sequence[Node]) -> Status:
        if not clauses:
            return True
        own = [child for child in parts(clauses[0]) if not child.type.endswith("_clause")]
        if not (then := next((child for child in clauses[0].children if child.type == "then"), None)):
            return self._all(own)
        status = self._all([child for child in own if child.start_byte < then.start_byte])
        body = [child for child in own if child.start_byte > then.start_byte]
        return self._choose(status, partial(self._all, body), partial(self._clauses, clauses[1:]))

    def _case_statement(self, node: Node) -> Status:
        items = [child for child in parts(node) if child.type == "case_item"]
        if any(child.type in (";&", ";;&") for item in items for child in item.children):
            raise self.fault("has a case that falls through, which cannot be read without running it")
        return self._cases(words.joined(text_of(field(node, "value")), self.variables), items)

    def _cases(self, value: str, items: Sequence[Node]) -> Status:
        if not items:
            return True
        patterns = items[0].children_by_field_name("value")
        found = [matches(value, words.joined(text_of(one), self.variables), self.variables) for one in patterns]
        status = True in found or next((one for one in found if one is not False), False)
        body = [child for child in parts(items[0]) if child not in patterns]
        return self._choose(status, partial(self._all, body), partial(self._cases, value, items[1:]))

    def _for_statement(self, node: Node) -> Status:
        name, listed = text_of(field(node, "variable")), node.children_by_field_name("value")
        values = self._fields(listed) if listed else list(self.variables.state.arguments)
        if len(values) == 1 and (ends := _RANGE.fullmatch(values[0])):
            values = list(map(str, range(int(ends[1]), int(ends[2]) + 1)))
        values = [value for value in values if self.variables.resolved(value)]

        def has_another() -> Status:
            if not values:
                return False
            value = values.pop(0)
            if re.search(r"[*?{]", value):
                value = self.variables.unknowns.mark(Unknown(f"what `{MARK.sub('...', value)[:60]}` expands to"))
            self.variables.set(name, value)
            return self.variables.unknowns.whole(value) or True

        return self._loop(has_another, field(node, "body"), most=len(values))

    def _c_style_for_statement(self, node: Node) -> Status:
        first, condition, update = text_of(node).partition("((")[2].split(";", 2)
        update = re.split(r"\)\)\s*[;\n{d]", update, maxsplit=1)[0]
        self.variables.arithmetic(first)
        return self._loop(lambda: self._is_true(condition), field(node, "body"), partial(self._is_true, update))

    def _while_statement(self, node: Node) -> Status:
        *conditions, body = parts(node)
        flipped = negated if text_of(node).startswith("until") else lambda status: status
        return self._loop(lambda: flipped(self._all(conditions)), body)

    def _loop(
        self, goes_on: Callable[[], Status], body: Node, update: Branch = tuple, most: int = MOST_TURNS
    ) -> Status:
        def turn() -> Status:
            self.frame("continue", partial(self.run, body))
            update()
            return True

        def turns() -> None:
            status: Status = True
            for _ in range(most):
                if (status := goes_on()) is not True:
                    break
                turn()
            else:
                status = goes_on() is not False and Unknown(f"how often the loop on line {self.line} turns")
            self._choose(status, turn, lambda: True)

        self.frame("break", turns)
        return True

    def _function_definition(self, node: Node) -> Status:
        self.commands.functions[text_of(field(node, "name"))] = partial(self.run, field(node, "body"))
        return True
