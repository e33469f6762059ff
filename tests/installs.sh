#!/usr/bin/env bash
# Installs a wheel, an sdist and a git URL outside the checkout, and runs the README's example.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

"${PYTHON:-python3}" -m venv env
env/bin/python -m pip install --quiet build
env/bin/python -m build --outdir dist "$checkout" >/dev/null

for source in dist/*.whl dist/*.tar.gz "git+file://$checkout"; do
  env/bin/python -m pip install --quiet "$source"
  env/bin/python "$checkout/tests/readme.py"
  for package in jaxops gradcheck compare; do test -f env/lib/*/site-packages/$package/py.typed; done
  env/bin/python -m pip uninstall --quiet --yes jaxops
  echo "installs and runs: $source"
done
