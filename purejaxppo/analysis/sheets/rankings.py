"""The tables that rank the methods within each environment.

A method is one of the things compared, and `by` names the settings that tell methods apart. A
leaderboard holds scores that can be compared with each other, with a group of seeds for each
method. A place is a group with its rank and score. The `statistic` over seeds is "mean" or "iqm".
A variant is the settings that set a task apart from its plain environment, as text such as
"env_params.gravity = 5".
"""

from collections import Counter
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import pandas as pd

from purejaxppo.analysis.comparison import RUN, TOTAL_STEPS, EnvComparison, grouped
from purejaxppo.analysis.formats import Sheet
from purejaxppo.analysis.groups import Group, describe
from purejaxppo.analysis.leaderboards import Leaderboard, Split, split
from purejaxppo.analysis.methods import Environments, environment_notes, name_of_all
from purejaxppo.analysis.ranking import Place, beats, rank, standings, verdict
from purejaxppo.analysis.statistics import interval_columns
from purejaxppo.analysis.titles import INTERVAL_TITLES, STATISTIC_TITLES
from purejaxppo.analysis.wording import listed, quoted, unique

MOST_COMPARED = 10
RANKED_APART = (
    "There are several rankings, since scores compare only on one task, after equal steps, and "
    "with one kind of score."
)


class Ranked(NamedTuple):
    """One environment's leaderboards, each with its groups from the best to the worst."""

    comparison: EnvComparison
    split: Split
    places: dict[Leaderboard, list[Place]]

    def labelled(self) -> dict[str, Group]:
        """Each group once, by its label. A label that two groups have gets its board's name."""
        by_key: dict[str, tuple[Leaderboard, Group]] = {}
        for board, places in self.places.items():
            for place in places:
                by_key.setdefault(place.group.key, (board, place.group))

        label_counts = Counter(group.label for _, group in by_key.values())
        by_label = {}
        for board, group in by_key.values():
            label = group.label
            if label_counts[label] > 1:
                label = f"{label}, {board.name}"
            by_label[label] = group
        return by_label


def ranked(comparison: EnvComparison, found: Split, statistic: str) -> Ranked:
    """Rank the groups of each leaderboard in `found`, which `split` made of the `comparison`."""
    places = {board: rank(board, statistic) for board in found.boards}
    return Ranked(comparison, found, places)


def rank_all(environments: Environments, by: Sequence[str], statistic: str) -> list[Ranked]:
    """In each of the `environments`, rank the methods that differ in `by`, by `statistic`."""
    return [ranked(comparison, split(comparison, by), statistic) for comparison in environments]


def ranking(rankings: Sequence[Ranked], by: Sequence[str], statistic: str) -> Sheet:
    """A row for each method on each leaderboard, with its rank and its score.

    Args:
        rankings: What `rank_all` returns.
        by: The `by` that it was given.
        statistic: The `statistic` that it was given.
    """
    table, brief = _ranking_tables(rankings, by, statistic)
    verdicts, bold = _verdicts(rankings)
    caption = _ranking_caption(rankings, statistic)
    notes = notes_of(rankings)

    boards_by_scoring = grouped(_all_boards(rankings), lambda board: board.scoring)
    for boards in boards_by_scoring:
        sentence = _what_a_score_is(boards)
        if len(boards_by_scoring) == 1:
            caption += f" {sentence}"
        else:
            notes.append(f"In the ranking {listed(board.name for board in boards)}: {sentence}")
    if _has_several_boards_per_env(rankings) and not by:
        notes.insert(0, RANKED_APART)
    return Sheet(table, caption, verdicts, notes, brief, bold)


def odds(rankings: Sequence[Ranked]) -> Sheet:
    """For each pair of the best methods, the chance that a seed of one beats the other's."""
    rows = []
    for env_ranking in rankings:
        env = env_ranking.comparison.env
        label_by_key = {group.key: label for label, group in env_ranking.labelled().items()}
        for board, places in env_ranking.places.items():
            best = [place for place in places if place.rank][:MOST_COMPARED]
            for first, second in product(best, repeat=2):
                label = label_by_key[first.group.key]
                other_label = label_by_key[second.group.key]
                rows.append((env, label, other_label, beats(board, first, second)))
    table = pd.DataFrame(rows, columns=["environment", "group", "other", "probability"])
    table = table.dropna().reset_index(drop=True)  # A method against itself has no probability.
    caption = (
        f"The probability of improvement in {name_of_all(environments_of(rankings))}, among the "
        f"best {MOST_COMPARED} methods. It is the chance that a seed of one beats a seed of the "
        "other."
    )
    return Sheet(table, caption, notes=notes_of(rankings))


def environments_of(rankings: Sequence[Ranked]) -> Environments:
    """The comparison that each of the `rankings` was made from."""
    return [env_ranking.comparison for env_ranking in rankings]


def notes_of(rankings: Sequence[Ranked]) -> list[str]:
    """The notes of the `rankings`. A note that holds in only some environments names those."""
    envs_by_note: dict[str, list[str]] = {}
    for env_ranking in rankings:
        env_notes = []
        for board in env_ranking.places:
            env_notes += _notes_on_board(board)
        for note in env_notes + env_ranking.split.notes:
            envs_by_note.setdefault(note, []).append(env_ranking.comparison.env)

    notes = environment_notes(environments_of(rankings))
    for note, envs in envs_by_note.items():
        if len(set(envs)) == len(rankings):
            notes.append(note)
        else:
            notes.append(f"{listed(envs)}: {note}")
    return unique(notes)


def _notes_on_board(board: Leaderboard) -> list[str]:
    """A leaderboard's own notes, and notes on any populations or diverged seeds in it."""
    notes = list(board.notes)
    populations = [group.label for group in board.groups if group.run.is_pbt]
    if populations:
        notes.append(
            f"In {quoted(populations)}, a population counts as one seed, by its mean, since its "
            "members copy each other."
        )
    if any(group.diverged for group in board.groups):
        notes.append("A method has no score if one of its seeds diverged, or gave NaN.")
    return notes


def _all_boards(rankings: Sequence[Ranked]) -> list[Leaderboard]:
    boards = []
    for env_ranking in rankings:
        boards += env_ranking.split.boards
    return boards


def _has_several_boards_per_env(rankings: Sequence[Ranked]) -> bool:
    return any(len(env_ranking.places) > 1 for env_ranking in rankings)


def _is_one_board(rankings: Sequence[Ranked]) -> bool:
    return len(rankings) == 1 and not _has_several_boards_per_env(rankings)


def _ranking_tables(
    rankings: Sequence[Ranked], by: Sequence[str], statistic: str
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The table with a row for each method on each leaderboard, and a narrower one for a paper."""
    shows_study = _has_several_boards_per_env(rankings)
    naming_columns = _naming_columns(rankings, by)
    rows = []
    brief_rows = []
    for comparison, _, places_by_board in rankings:
        for board, places in places_by_board.items():
            with_rank = [place for place in places if place.rank]
            winner = with_rank[0] if with_rank else places[0]
            for place in places:
                group = place.group
                scores = _score_cells(place, statistic)
                row: dict[str, Any] = {"environment": comparison.env}
                if shows_study:
                    row["study"] = board.name
                row["rank"] = place.rank
                row |= _naming_cells(comparison, group, naming_columns)
                row |= scores
                row["beats_first"] = beats(board, place, winner)
                row["steps"] = group.rows[0].steps
                if by and RUN not in naming_columns:
                    row["runs"] = listed(group.runs)
                rows.append(row)

                study = f"{comparison.env} {board.name}"
                brief_rows.append({"study": study, "method": group.label, **scores})

    score_types = dict.fromkeys(interval_columns(statistic), float)
    brief_types = {"seeds": int, "diverged": int, **score_types}
    other_types = {"environment": str, "rank": "Int64", "beats_first": float, "steps": "Int64"}
    # Settings' columns keep the dtype `object`, so that their values aren't rounded for display.
    table = pd.DataFrame(rows, dtype=object).astype(brief_types | other_types)
    return table, pd.DataFrame(brief_rows).astype(brief_types)


def _score_cells(place: Place, statistic: str) -> dict[str, float]:
    score_column, low_column, high_column = interval_columns(statistic)
    return {
        score_column: place.score,
        low_column: place.low,
        high_column: place.high,
        "seeds": place.group.seeds,
        "diverged": place.group.diverged,
    }


def _naming_columns(rankings: Sequence[Ranked], by: Sequence[str]) -> list[str]:
    """The columns that tell the rows apart: the run if it is needed, and then settings."""
    names: list[str] = []
    for env_ranking in rankings:
        comparison = env_ranking.comparison
        if by and not env_ranking.split.objection:
            for board in env_ranking.split.boards:
                for group in board.groups:
                    if not group.run.is_outside:
                        names += [name for name, _ in group.level]
        else:
            if len(comparison.runs) > 1:
                names.append(RUN)
            names += [name for name in comparison.varied if name != TOTAL_STEPS]

    settings = [name for name in unique(names) if name != RUN]
    if RUN in names or not settings:
        return [RUN, *settings]
    return settings


def _naming_cells(comparison: EnvComparison, group: Group, names: Sequence[str]) -> dict[str, Any]:
    """A group's value of each setting, or a text for its values where it pools several."""
    if group.run.is_outside:
        return dict.fromkeys(names) | {names[0]: group.label}
    level = dict(group.level)
    cells = {}
    for name in names:
        texts = {row.text(name) for row in group.rows}
        text = level.get(name, listed(sorted(texts)))
        label = describe(((name, text),))
        users_label = describe(((name, text),), comparison.names)
        if users_label != label:
            cells[name] = users_label
        elif name in comparison.values and texts == {text}:
            # The value itself keeps its type, so that a number can be sorted and filtered.
            cells[name] = comparison.values[name].iat[group.rows[0].position]
        else:
            cells[name] = text
    return cells


def _verdicts(rankings: Sequence[Ranked]) -> tuple[list[str], list[int]]:
    """A sentence for each leaderboard, and the table's rows that hold a clear winner."""
    sentences = []
    winning_rows = []
    first_row = 0
    for comparison, _, places_by_board in rankings:
        for board, places in places_by_board.items():
            if board.objection:
                sentences.append(board.objection)
            else:
                scope = "" if _is_one_board(rankings) else _scope(comparison, board)
                result = verdict(standings(places), scope)
                if result.sentence:
                    sentences.append(result.sentence)
                if result.is_clear:
                    winning_rows.append(first_row)
            first_row += len(places)
    return unique(sentences), winning_rows


def _scope(comparison: EnvComparison, board: Leaderboard) -> str:
    """The first words of the sentence on who won a leaderboard, such as "On CartPole-v1"."""
    if board.variant:
        return f"On {comparison.env} with {board.variant}"
    return f"On {comparison.env}"


def _ranking_caption(rankings: Sequence[Ranked], statistic: str) -> str:
    first = rankings[0]
    if _is_one_board(rankings):
        name_without_runs, _, _ = first.split.boards[0].name.partition(", in “")
        where = f"on {first.comparison.env} {name_without_runs}"
    else:
        where = f"in {name_of_all(environments_of(rankings))}"
    interval = INTERVAL_TITLES[first.comparison.intervals]
    return f"{STATISTIC_TITLES[statistic]} score {where}, with its {interval} over seeds."


def _what_a_score_is(boards: Sequence[Leaderboard]) -> str:
    """A sentence that says what the scores are, on leaderboards with one kind of score."""
    runs = []
    for board in boards:
        runs += [row.run for row in board.rows]
    return boards[0].scoring.sentence(unique(runs))
