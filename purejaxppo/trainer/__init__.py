"""An algorithm in an environment, as pure functions: checks, teams, evaluation and policies."""
