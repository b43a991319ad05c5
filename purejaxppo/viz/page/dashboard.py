"""The report's page, served on loopback and kept up to date. It writes nothing.

No request names a file: runs are asked for by the names that a search of the folder found.
A version is a hash of what an answer depends on, so a page is never sent the same answer twice.
Outside scores come from another library or a paper, and a replay is a video of one episode.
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
from purejaxppo.analysis.comparison import EnvComparison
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
# The files that are read in a run's folder.
_READ = ("run.json", "summary.json", "experiment.toml", "metrics/*", "checkpoints/**/*")


class Request(NamedTuple):
    """What a page wants to see."""

    env: str = ""  # without one, that of the run that began last
    is_across_tasks: bool = False
    metric: str = ""


class _Run(NamedTuple):
    directory: RunDirectory
    identity: str  # differs for a new run in the same folder
    state: object  # changes whenever its results do
    begun: float  # as a timestamp


class Dashboard(ThreadingHTTPServer):
    """The server. Call `serve_forever` to start it.

    Args:
        given: Runs, folders of runs, and tables of outside scores.
        port: The port on 127.0.0.1, or 0 for any free one.
        run_code: Whether a replay may run the user's code that a run names.
        **rules: How to compare the runs, as `sources.read_rules` takes it.
    """

    def __init__(
        self, given: Sequence[sources.Source], port: int, run_code: bool, **rules: Any
    ) -> None:
        folders, tables = sources.sort_sources(given)
        for folder in folders:
            if not folder.is_dir():
                raise UsageError(f"There is no folder {folder}. Name a run, or a folder for runs.")
        self._folders = [folder.resolve() for folder in folders]
        self.page = build_page(None)

        self._given_tables = tables
        self._given_rules = rules
        self._outside = outside.read_outside(tables)
        self._rules = sources.read_rules(**rules)
        self._last_file_states = self._file_states()
        self._file_problem = ""

        # By a run's name: its identity and state when it was last read, and what was read.
        self._tables: dict[str, tuple[object, RunTables]] = {}
        self._content_lock = threading.Lock()

        self._previews = Previews(run_code)
        self._replay_thread = ThreadPoolExecutor(1)
        # By a run's name and identity: the version of its latest replay, and that replay.
        self._replays: dict[tuple[str, str], tuple[str, Future[dict[str, Any]]]] = {}

        port = settings.whole(0, 65535)("port", port)
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise UsageError(f"Can't serve on port {port}: {error.strerror}. Use --port.") from None

    def content(self, request: Request, known: str = "") -> dict[str, Any] | None:
        """What the page asked for, or None if the page already has it as the version `known`."""
        runs, problems = self._find_runs()
        with self._content_lock:
            file_states = self._read_files(problems)
        directories = {name: run.directory for name, run in runs.items()}
        identities = identify(directories, self._rules.same_code)
        offered = _runs_by_env(identities)
        our_envs = set(offered)
        for outside_env, name in outside.names_of(self._outside, our_envs):
            offered.setdefault(outside_env, []).append(name)

        env = request.env or next(iter(offered), "")
        wanted_envs = list(offered) if request.is_across_tasks else [env]
        shown = {}
        for wanted_env in wanted_envs:
            for name in offered.get(wanted_env, ()):
                if name in runs:
                    shown[name] = runs[name]

        run_states = sorted((name, run.identity, run.state) for name, run in shown.items())
        asked = env, request.is_across_tasks, request.metric
        version = _digest((offered, asked, run_states, file_states, problems))
        if version == known:
            return None

        with self._content_lock:
            tables = self._read_runs(shown, identities, problems)
            compared = sources.environments(tables, self._outside, self._rules, our_envs)
            compared = [comparison for comparison in compared if comparison.env in wanted_envs]
            content = self._compute_content(request, offered, compared)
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
        """A run's latest replay. If it has none, or an outdated one, a new one is begun.

        A request never waits, so this returns None while a replay is being made. It also returns
        None if the page already has the replay as the version `known`.
        """
        runs, _ = self._find_runs()
        run = runs.get(name)
        if run is None or not 0 <= member < run.directory.size:
            return None
        checkpoints = sorted(_glob(run.directory.path, "checkpoints/*/*[0-9]"))
        version = _digest((member, run.identity, checkpoints))
        key = name, run.identity
        made_version, future = self._replays.get(key, (None, None))
        if future is None or (future.done() and made_version != version):
            new_future = self._replay_thread.submit(self._previews.make, run.directory, member)
            self._replays[key] = version, new_future
        if future is None or not future.done() or made_version == known:
            return None
        return future.result() | {"version": made_version, "identity": run.identity}

    def server_close(self) -> None:
        self._replay_thread.shutdown(wait=False, cancel_futures=True)
        super().server_close()

    def _compute_content(
        self, request: Request, offered: Mapping[str, list[str]], compared: list[EnvComparison]
    ) -> dict[str, Any]:
        """The data for the tab that `request` asks for. `offered` has each environment's runs."""
        in_order = {env: sorted(offered[env]) for env in sorted(offered)}
        content = page_content(in_order, compared)
        if request.is_across_tasks:
            content["tasks"] = tasks_content(compared, self._rules.baselines)
        else:
            for comparison in compared:
                page = environment_content(comparison, share=1 / len(offered), only=request.metric)
                content["pages"].append(page)
        return content

    def _find_runs(self) -> tuple[dict[str, _Run], list[str]]:
        """The runs by name, with the newest first, and a sentence for each that can't be read."""
        paths: list[Path] = []
        for folder in self._folders:
            paths += find_runs(folder)
        runs = {}
        problems = []
        for name, path in sources.name_runs(self._folders, paths).items():
            try:
                runs[name] = self._open_run(name, path)
            except (ValueError, OSError) as error:
                if (path / MANIFEST).exists():  # otherwise the run has just been deleted
                    problems.append(str(error))
        newest_first = sorted(runs, key=lambda name: -runs[name].begun)
        return {name: runs[name] for name in newest_first}, problems

    def _open_run(self, name: str, path: Path) -> _Run:
        """Open one run, and note what shows whether it has changed or been replaced."""
        if self._links_outside(path):
            raise UsageError(f"{name} is left out: it links to a file outside this folder.")
        changed = last_change(path)
        directory = RunDirectory(path)
        begun = (path / MANIFEST).stat().st_mtime
        state = changed, status(directory)
        return _Run(directory, identity(directory), state, begun)

    def _file_states(self) -> list[object]:
        """The time and the size of each file of outside scores or baselines, to notice edits."""
        states: list[object] = []
        for file in *self._given_tables, self._given_rules.get("baselines"):
            if isinstance(file, str | os.PathLike):
                try:
                    stat = local_path(file).stat()
                    states.append((stat.st_mtime_ns, stat.st_size))
                except OSError:
                    states.append(None)
        return states

    def _read_files(self, problems: list[str]) -> list[object]:
        """Read the files of outside scores and baselines again if they have changed.

        An error is added to `problems`, and then no outside scores are shown. It returns the files'
        times and sizes.
        """
        states = self._file_states()
        if states != self._last_file_states:
            self._last_file_states = states
            self._file_problem = ""
            try:
                self._rules = sources.read_rules(**self._given_rules)
                self._outside = outside.read_outside(self._given_tables)
            except UsageError as error:
                self._outside = outside.read_outside([])
                self._file_problem = str(error)
        if self._file_problem:
            problems.append(self._file_problem)
        return states

    def _read_runs(
        self, shown: Mapping[str, _Run], identities: Mapping[str, Identity], problems: list[str]
    ) -> list[RunTables]:
        """The tables of the shown runs. Only those that have changed are read again."""
        cached = self._tables
        self._tables = {}
        all_tables = []
        for name, run in sorted(shown.items()):
            version = run.identity, run.state
            cached_version, tables = cached.get(name, (None, None))
            if tables is None or cached_version != version:
                try:
                    tables = read_tables(run.directory, name, identities[name])
                except (ValueError, OSError) as error:
                    problems.append(str(error))
                    continue
            self._tables[name] = version, tables
            # A run's `Identity` depends on the other runs, so it may change while the run doesn't.
            all_tables.append(replace(tables, identity=identities[name]))
        return all_tables

    def _links_outside(self, run: Path) -> bool:
        """Whether a file that would be read is a link to somewhere outside the served folders."""
        paths = [run / "metrics", run / "checkpoints"]
        for pattern in _READ:
            paths += _glob(run, pattern)
        for path in paths:
            if path.is_symlink():
                target = path.resolve()
                if not any(target.is_relative_to(folder) for folder in self._folders):
                    return True
        return False


class _Handler(BaseHTTPRequestHandler):
    server: Dashboard

    def do_GET(self) -> None:
        """Answer a request for the page, its content or a replay, if it is for localhost."""
        address = urlsplit(self.path)
        query: dict[str, str] = defaultdict(str)
        for name, values in parse_qs(address.query, keep_blank_values=True).items():
            query[name] = values[0]
        host = urlsplit(f"//{self.headers.get('Host', '')}").hostname

        if host not in _OWN_NAMES:
            self._send(403, "text/plain", "Open this page as localhost or 127.0.0.1.")
        elif address.path == "/":
            self._send(200, "text/html", self.server.page)
        elif address.path == "/content":
            request = Request(query["env"], query["across"] == "true", query["metric"])
            self._send_json(self.server.content(request, query["known"]))
        elif address.path == "/replay" and query["member"].isdecimal():
            self._send_json(self.server.replay(query["run"], int(query["member"]), query["known"]))
        else:
            self._send(404, "text/plain", "Not found.")

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing, since a line for each poll would bury the address that was printed."""

    def _send_json(self, answer: Mapping[str, Any] | None) -> None:
        self._send(200, "application/json", as_json(answer))

    def _send(self, status: int, media_type: str, text: str) -> None:
        body = text.encode()
        with suppress(ConnectionError):  # the viewer closed the page
            self.send_response(status)
            self.send_header("Content-Type", f"{media_type}; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Cache-Control", "no-store")
            self.send_header("X-Content-Type-Options", "nosniff")
            self.end_headers()
            self.wfile.write(body)


def _runs_by_env(identities: Mapping[str, Identity]) -> dict[str, list[str]]:
    """The names of the runs in each environment. A run that sweeps them is in several."""
    by_env: dict[str, list[str]] = {}
    for name, run_identity in identities.items():
        for env in dict.fromkeys(run_identity.labels["env"].values()):
            by_env.setdefault(env, []).append(name)
    return by_env


def _glob(run: Path, pattern: str) -> list[Path]:
    """The paths in the run that match `pattern`. It starts again if a folder vanishes."""
    try:
        return list(run.glob(pattern))
    except FileNotFoundError:  # an old checkpoint was deleted during the search
        return _glob(run, pattern)


def _digest(value: Any) -> str:
    return sha256(repr(value).encode()).hexdigest()[:16]
