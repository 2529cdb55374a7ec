#!/usr/bin/env bash
# Downloads a benchmark's preprocessed C4 and its tokenizer through MLCommons's own downloader, and verifies them.
# Run it again to go on with an interrupted download.
#
#   scripts/download_data.sh 405b|8b DATADIR
set -euo pipefail

refuse() { echo "error: $*" >&2; exit 2; }
(($# == 2)) || refuse "usage: $0 405b|8b DATADIR"
case $1 in
  405b | llama31_405b) name=mixtral-8x22b ;;
  8b | llama31_8b) name=llama-3-1-8b ;;
  *) refuse "$1 is neither 405b nor 8b" ;;
esac
for other in "$2"/*-preprocessed-c4-dataset.md5; do # the two benchmarks' files have the same names
  [[ ! -e $other || ${other##*/} == "$name"-* ]] || refuse "$2 holds the other benchmark's data; choose another folder"
done

downloader=${MLC_DOWNLOADER:-}
if [[ -z $downloader ]]; then
  downloader=$(mktemp)
  trap 'rm -f "$downloader"' EXIT
  wget --no-verbose --output-document="$downloader" \
    https://raw.githubusercontent.com/mlcommons/r2-downloader/refs/heads/main/mlc-r2-downloader.sh
fi
bash "$downloader" -d "$2" "https://training.mlcommons-storage.org/metadata/$name-preprocessed-c4-dataset.uri"
bash "$downloader" -d "$2/tokenizer" "https://training.mlcommons-storage.org/metadata/$name-tokenizer.uri"
"$(dirname "$0")/verify_data.sh" "$2"
