"""A kind of contract that import-linter lacks. pyproject.toml uses it."""

import sys

from importlinter import Contract, ContractCheck, fields, output


class StandardLibraryOnly(Contract):
    """A package imports nothing but itself and the standard library."""

    package = fields.StringField()

    def check(self, graph, verbose):
        inside = {self.package, *graph.find_descendants(self.package)}
        foreign = [
            f"{module} -> {imported}"
            for module in sorted(inside)
            for imported in sorted(graph.find_modules_directly_imported_by(module) - inside)
            if imported not in sys.stdlib_module_names
        ]
        return ContractCheck(kept=not foreign, metadata={"foreign": foreign})

    def render_broken_contract(self, check):
        for line in check.metadata["foreign"]:
            output.print_error(line)
