"""Run `rowpact doctor --json`, and find things in its report."""

import json


class Report(dict):
    """The checks, by subject."""

    def __init__(self, project, *flags):
        result = project.cli("doctor", "--json", *flags)
        assert result.stdout, result.stderr
        whole = json.loads(result.stdout)
        super().__init__({check["subject"]: check for check in whole["checks"]})
        self.text = result.output
        assert len(self) == len(whole["checks"])
        assert whole["ok"] == (not self.having("failed"))
        assert result.exit_code == (0 if whole["ok"] else 1)
        assert all(bool(c["fix"]) == (c["status"] != "ok") for c in self.values())

    def having(self, status):
        return [subject for subject, check in self.items() if check["status"] == status]

    def says(self, subject, status, words):
        check = self[subject]
        assert check["status"] == status, check
        assert words in f"{check['detail']} Fix: {check['fix']}"
