#!/usr/bin/env bash
# Writes docs/reference/ from the code, and builds the manual in build/manual/site/. Any warning,
# such as a broken link, fails the build. To read it, with search:
#   python3 -m http.server --bind 127.0.0.1 --directory build/manual/site
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
make_environment docs

cd "$ROOT"
[ -n "${CI:-}" ] || "$VENV/bin/python" launch/reference.py # In CI, a test checks it as it is.
rm -rf build/manual && mkdir -p build/manual
cp -r docs launch/site/zensical.toml build/manual # Zensical wants the pages below its config.
cp launch/site/extra.css build/manual/docs
PYTHONPATH=launch/site "$VENV/bin/zensical" build --strict --config-file build/manual/zensical.toml
