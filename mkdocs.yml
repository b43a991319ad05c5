site_name: purejaxppo
site_description: PPO as one pure JAX function
use_directory_urls: false  # so that site/index.html opens from a folder, with no server
hooks: [experiments/manual/site_hooks.py]
watch: [README.md, CONTRIBUTING.md, CHANGELOG.md]

nav:
  - Home: index.md
  - Start here:
      - first_hour.md
      - walkthrough.md
      - migrating.md
  - Train:
      - training.md
      - algorithms.md
      - search.md
      - runs.md
      - colab.md
      - hardware.md
      - debugging.md
  - Bring your task:
      - environments.md
      - networks.md
      - agents.md
      - robots.md
      - own_robot.md
  - Change how it learns:
      - extending.md
      - recipes.md
      - levels.md
      - demonstrations.md
      - own_algorithm.md
  - Study the results:
      - viewing.md
      - evaluation.md
      - comparing.md
  - Notebooks:
      - notebooks/quickstart.md
      - notebooks/search.md
      - notebooks/custom.md
      - notebooks/own_algorithm.md
      - notebooks/brax.md
      - notebooks/memory_and_agents.md
      - notebooks/meta_learning.md
  - Reference:
      - settings.md
      - api.md
      - iteration.md
      - compiler.md
      - speed.md
      - scores.md
      - CHANGELOG.md
  - Development:
      - CONTRIBUTING.md
      - architecture.md
not_in_nav: /source/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # web fonts need a network
  features: [content.code.copy, navigation.sections, navigation.footer]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
