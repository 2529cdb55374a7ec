#!/usr/bin/env bash
# Checks downloaded data against the MD5 lists that download_data.sh leaves beside it, as after a copy.
#
#   scripts/verify_data.sh DATADIR
set -euo pipefail
shopt -s nullglob

(($# == 1)) || { echo "error: usage: $0 DATADIR" >&2; exit 2; }
lists=("$1"/*.md5 "$1"/*/*.md5)
((${#lists[@]})) || { echo "error: $1 holds no .md5 list; scripts/download_data.sh fetches one" >&2; exit 2; }
for list in "${lists[@]}"; do
  (cd "$(dirname -- "$list")" && md5sum --check --quiet --strict -- "${list##*/}") || {
    echo "error: the files above do not match $list; delete them and download again" >&2
    exit 3
  }
done
echo "All files in $1 match their checksums."
