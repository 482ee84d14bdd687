"""Parts of features that a built-in plugin shares with `chat` or `evals`, built on public names."""
