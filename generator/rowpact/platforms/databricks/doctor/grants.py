"""Whether the job's principal holds a privilege in Unity Catalog."""

import re
from dataclasses import dataclass

from databricks.sdk import WorkspaceClient
from databricks.sdk.errors import NotFound, PermissionDenied
from databricks.sdk.service.iam import User

from rowpact.platforms.databricks.spec import EMAIL
from rowpact.platforms.doctor import Failed, Unchecked

EVERYONE = "account users"


@dataclass(frozen=True)
class Grants:
    client: WorkspaceClient
    me: User
    principal: str  # Whom the job runs as: the user, or the target's `run_as`.

    @property
    def is_me(self) -> bool:
        return self.principal.lower() == (self.me.user_name or "").lower()

    def require(self, kind: str, name: str, *privileges: str) -> None:
        """Require the privileges on a securable, and the use of its catalog and schema."""
        catalog, schema = name.split(".")[:2]
        needed = {
            ("catalog", catalog): ["USE CATALOG"],
            ("schema", f"{catalog}.{schema}"): ["USE SCHEMA"],
        }
        needed.setdefault((kind, name), []).extend(privileges)
        lacking, statements = [], []
        for (each_kind, each_name), wanted in needed.items():
            if missing := ", ".join(self._missing(each_kind, each_name, wanted)):
                lacking.append(f"{missing} on {each_name}")
                statements.append(self.statement(each_kind, each_name, missing))
        if lacking:
            detail = f"{self.principal} lacks {' and '.join(lacking)}"
            raise Failed(detail, f"ask the owner to run: {' '.join(statements)}")

    def statement(self, kind: str, name: str, privileges: str) -> str:
        quoted = ".".join(f"`{part}`" for part in name.split("."))
        securable = kind.upper().replace("_", " ")
        return f"GRANT {privileges} ON {securable} {quoted} TO `{self.principal}`;"

    def _missing(self, kind: str, name: str, wanted: list[str]) -> list[str]:
        try:
            held = self._held(kind, name)
            missing = [privilege for privilege in wanted if privilege not in held]
            if not missing or "ALL PRIVILEGES" in held:
                return []
            owner = self._owner(kind, name)  # An owner's privileges are not listed as grants.
        except NotFound:
            raise Failed(
                f"there is no {kind} {name}", "create it, or correct the name in the target"
            ) from None
        except PermissionDenied as error:
            if self.is_me:  # Whoever holds a privilege may see their own grants.
                return wanted
            fix = f"run doctor as {self.principal}, or as the owner of {name}"
            raise Unchecked(f"you may not read the grants on {name}: {error}", fix) from None
        if owner.lower() in self._names():
            return []
        if not self.is_me and _is_group(owner):
            raise Unchecked(
                f"{self.principal} has no grant of {', '.join(missing)} on {name}, but may be in "
                f"the group {owner}, which owns it",
                f"if it is not, run: {self.statement(kind, name, ', '.join(missing))}",
            )
        return missing

    def _names(self) -> set[str]:
        """The principal, and those of its groups that are known."""
        groups = [group.display or "" for group in self.me.groups or ()] if self.is_me else []
        return {name.lower() for name in (self.principal, EVERYONE, *groups)}

    def _held(self, kind: str, name: str) -> set[str]:
        held, page_token = set[str](), None
        while True:
            page = self.client.grants.get_effective(
                kind, name, principal=self.principal, max_results=0, page_token=page_token
            )
            for assignment in page.privilege_assignments or ():
                granted = (each.privilege for each in assignment.privileges or ())
                held.update(privilege.value.replace("_", " ") for privilege in granted if privilege)
            if not (page_token := page.next_page_token):
                return held

    def _owner(self, kind: str, name: str) -> str:
        if kind == "model_service":
            service = self.client.ai_gateway.get_model_service(f"model-services/{name}")
            return service.effective_owner or ""
        if kind == "volume":
            return self.client.volumes.read(name).owner or ""
        if kind == "catalog":
            return self.client.catalogs.get(name).owner or ""
        if kind == "schema":
            return self.client.schemas.get(name).owner or ""
        return self.client.tables.get(name).owner or ""


def _is_group(owner: str) -> bool:
    return bool(owner) and not re.fullmatch(rf"{EMAIL}|[0-9a-fA-F-]{{36}}|System user", owner)
