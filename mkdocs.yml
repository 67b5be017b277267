site_name: solorl
theme:
  name: readthedocs
  highlightjs: false
extra_css:
  - tables.css
validation:
  omitted_files: warn
  anchors: warn
exclude_docs: |
  generate.py
  __pycache__/
nav:
  - index.md
  - Start:
      - getting-started.md
      - your-own-environment.md
      - python.md
      - examples.md
      - troubleshooting.md
      - coming-from.md
  - Algorithms:
      - algorithms.md
      - algorithms/ppo.md
      - algorithms/flash-sac.md
      - algorithms/sac.md
      - algorithms/td3.md
      - algorithms/dqn.md
      - algorithms/pqn.md
      - algorithms/memory.md
      - algorithms/lagrangian.md
      - algorithms/hindsight.md
      - algorithms/curiosity.md
      - algorithms/mappo.md
      - algorithms/self-play.md
      - algorithms/offline.md
      - algorithms/atari.md
      - algorithms/pbt.md
      - algorithms/evolution.md
      - algorithms/a2c-trpo.md
  - Train:
      - runs.md
      - environments.md
      - units.md
      - performance.md
      - simulators.md
      - atari.md
      - offline.md
  - Use the results:
      - evaluation.md
      - experiments.md
      - sharing.md
  - Change it:
      - tutorial.md
      - copying-a-script.md
      - recipes.md
      - script-reference.md
      - architecture.md
      - contributing.md
  - Look up:
      - flags.md
      - reference.md
      - benchmarks.md
