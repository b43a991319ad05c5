"""The report's page, served on loopback and kept up to date. It writes nothing.

No request names a file: runs are asked for by the names that a search of the folder found.
"""

import os
import shlex
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qs, urlsplit

from purejaxppo.analysis import outside, sources
from purejaxppo.analysis.identity import Identity, identify
from purejaxppo.analysis.tables import RunTables, read_tables
from purejaxppo.config import UsageError, local_path, settings
from purejaxppo.runs.directory import MANIFEST, RunDirectory, find_runs, last_change, status
from purejaxppo.viz.page import as_json, build_page
from purejaxppo.viz.page.content import page_content
from purejaxppo.viz.page.environment import environment_content
from purejaxppo.viz.page.previews import Previews, identity
from purejaxppo.viz.page.tasks import tasks_content

# Any other name in a request means that some web site's name was pointed at this machine.
_OWN_NAMES = ("127.0.0.1", "localhost", "::1")
_READ = ("run.json", "summary.json", "experiment.toml", "metrics/*", "checkpoints/**/*")


class Request(NamedTuple):
    """What a page wants to see."""

    env: str = ""  # without one, that of the run that began last
    is_across_tasks: bool = False
    metric: str = ""


class _Found(NamedTuple):
    directory: RunDirectory
    identity: str
    state: object  # changes with its results
    begun: float


class Dashboard(ThreadingHTTPServer):
    def __init__(
        self, given: Sequence[sources.Source], port: int, run_code: bool, **rules: Any
    ) -> None:
        folders, tables = sources.sort_sources(given)
        for folder in folders:
            if not folder.is_dir():
                raise UsageError(f"There is no folder {folder}. Name a run, or a folder for runs.")
        self._folders, self.page = [*map(Path.resolve, folders)], build_page(None)
        self._given_tables, self._given_rules = tables, rules
        self._outside, self._rules = outside.read_outside(tables), sources.read_rules(**rules)
        self._files_read, self._file_problem = self._file_states(), ""
        self._tables: dict[str, tuple[object, RunTables]] = {}
        self._content_lock = threading.Lock()
        self._previews, self._player = Previews(run_code), ThreadPoolExecutor(1)
        self._replays: dict[tuple[str, str], tuple[str, Future[dict[str, Any]]]] = {}
        try:
            super().__init__(("127.0.0.1", settings.whole(0, 65535)("port", port)), _Handler)
        except OSError as error:
            raise UsageError(f"Can't serve on port {port}: {error.strerror}. Use --port.") from None

    def content(self, request: Request, known: str = "") -> dict[str, Any] | None:
        """None if its version would be the `known` one."""
        runs, problems = self._runs()
        with self._content_lock:
            files = self._read_files(problems)
        directories = {name: run.directory for name, run in runs.items()}
        identities = identify(directories, self._rules.same_code)
        offered: dict[str, list[str]] = {}
        for name, own in identities.items():
            for each in dict.fromkeys(own.labels["env"].values()):
                offered.setdefault(each, []).append(name)
        envs = set(offered)
        for each, name in outside.names_of(self._outside, envs):
            offered.setdefault(each, []).append(name)
        env = request.env or next(iter(offered), "")
        wanted = [*offered] if request.is_across_tasks else [env]
        shown = {x: runs[x] for each in wanted for x in offered.get(each, ()) if x in runs}
        states = sorted((name, run.identity, run.state) for name, run in shown.items())
        asked = env, request.is_across_tasks, request.metric
        version = _digest((offered, asked, states, files, problems))
        if version == known:
            return None
        with self._content_lock:
            tables = self._read(shown, identities, problems)
            compared = sources.environments(tables, self._outside, self._rules, envs)
            compared = [each for each in compared if each.env in wanted]
            content = page_content({x: sorted(offered[x]) for x in sorted(offered)}, compared)
            if request.is_across_tasks:
                content["tasks"] = tasks_content(compared, self._rules.baselines)
            else:
                content["pages"] = [
                    environment_content(each, 1 / len(offered), request.metric) for each in compared
                ]
        folder = next(iter(self._folders), Path("runs"))
        return content | {
            "version": version,
            "env": env,
            "folder": str(folder),
            "command": f"purejaxppo train cartpole --out {shlex.quote(str(folder / 'first'))}",
            "identities": [[name, run.identity] for name, run in shown.items()],
            "problems": problems,
        }

    def replay(self, name: str, member: int, known: str = "") -> dict[str, Any] | None:
        """None while one is being made, since a request never waits, or if it is `known`."""
        run = self._runs()[0].get(name)
        if run is None or not 0 <= member < run.directory.size:
            return None
        saved = sorted(_found(run.directory.path, "checkpoints/*/*[0-9]"))
        version = _digest((member, run.identity, saved))
        made_from, future = self._replays.get((name, run.identity), (None, None))
        if future is None or (future.done() and made_from != version):
            making = self._player.submit(self._previews.make, run.directory, member)
            self._replays[name, run.identity] = version, making
        if future is None or not future.done() or made_from == known:
            return None
        return future.result() | {"version": made_from, "identity": run.identity}

    def server_close(self) -> None:
        self._player.shutdown(wait=False, cancel_futures=True)
        super().server_close()

    def _runs(self) -> tuple[dict[str, _Found], list[str]]:
        """By name, the last begun first, and a sentence for each that can't be read."""
        runs, problems = {}, []
        paths = [path for folder in self._folders for path in find_runs(folder)]
        for name, path in sources.name_runs(self._folders, paths).items():
            try:
                if self._links_outside(path):
                    raise UsageError(f"{name} is left out: it links to a file outside this folder.")
                changed, directory = last_change(path), RunDirectory(path)
                begun = (path / MANIFEST).stat().st_mtime
                state = changed, status(directory)
                runs[name] = _Found(directory, identity(directory), state, begun)
            except (ValueError, OSError) as error:
                if (path / MANIFEST).exists():  # or else it was deleted just then
                    problems.append(str(error))
        return dict(sorted(runs.items(), key=lambda item: -item[1].begun)), problems

    def _file_states(self) -> list[object]:
        """These change when a table of outside scores or of baselines is saved."""
        states: list[object] = []
        for file in *self._given_tables, self._given_rules.get("baselines"):
            if isinstance(file, str | os.PathLike):
                try:
                    found = local_path(file).stat()
                    states.append((found.st_mtime_ns, found.st_size))
                except OSError:
                    states.append(None)
        return states

    def _read_files(self, problems: list[str]) -> list[object]:
        """Read those tables again if they have changed. A faulty one shows no old scores."""
        states = self._file_states()
        if states != self._files_read:
            self._files_read, self._file_problem = states, ""
            try:
                self._rules = sources.read_rules(**self._given_rules)
                self._outside = outside.read_outside(self._given_tables)
            except UsageError as error:
                self._outside, self._file_problem = outside.read_outside([]), str(error)
        if self._file_problem:
            problems.append(self._file_problem)
        return states

    def _read(
        self, shown: Mapping[str, _Found], identities: Mapping[str, Identity], problems: list[str]
    ) -> list[RunTables]:
        """Only the runs that have changed are read again."""
        before, self._tables = self._tables, {}
        for name, run in sorted(shown.items()):
            state, tables = before.get(name, (None, None))
            try:
                if tables is None or state != (run.identity, run.state):
                    tables = read_tables(run.directory, name, identities[name])
                self._tables[name] = (run.identity, run.state), tables
            except (ValueError, OSError) as error:
                problems.append(str(error))
        return [replace(x, identity=identities[name]) for name, (_, x) in self._tables.items()]

    def _links_outside(self, run: Path) -> bool:
        folders = [run / "metrics", run / "checkpoints"]
        paths = [*folders, *(path for pattern in _READ for path in _found(run, pattern))]
        targets = [path.resolve() for path in paths if path.is_symlink()]
        return not all(any(map(path.is_relative_to, self._folders)) for path in targets)


class _Handler(BaseHTTPRequestHandler):
    server: Dashboard

    def do_GET(self) -> None:
        address = urlsplit(self.path)
        query = parse_qs(address.query, keep_blank_values=True)
        first = defaultdict(str, {name: values[0] for name, values in query.items()})
        if urlsplit(f"//{self.headers.get('Host', '')}").hostname not in _OWN_NAMES:
            self._send(403, "text/plain", "Open this page as localhost or 127.0.0.1.")
        elif address.path == "/":
            self._send(200, "text/html", self.server.page)
        elif address.path == "/content":
            request = Request(first["env"], first["across"] == "true", first["metric"])
            self._send_json(self.server.content(request, first["known"]))
        elif address.path == "/replay" and first["member"].isdecimal():
            self._send_json(self.server.replay(first["run"], int(first["member"]), first["known"]))
        else:
            self._send(404, "text/plain", "Not found.")

    def log_message(self, format: str, *args: Any) -> None:
        """A line for each poll would bury the address."""

    def _send_json(self, answer: Mapping[str, Any] | None) -> None:
        self._send(200, "application/json", as_json(answer))

    def _send(self, status: int, kind: str, text: str) -> None:
        body = text.encode()
        with suppress(ConnectionError):  # the viewer closed the page
            self.send_response(status)
            self.send_header("Content-Type", f"{kind}; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Cache-Control", "no-store")
            self.send_header("X-Content-Type-Options", "nosniff")
            self.end_headers()
            self.wfile.write(body)


def _found(run: Path, pattern: str) -> list[Path]:
    try:
        return list(run.glob(pattern))
    except FileNotFoundError:  # an old checkpoint was pruned just then
        return _found(run, pattern)


def _digest(value: Any) -> str:
    return sha256(repr(value).encode()).hexdigest()[:16]
