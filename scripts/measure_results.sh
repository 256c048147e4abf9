#!/usr/bin/env bash
# Run the studies of docs/results.md on the corpora in the directory $1. Finished jobs in runs/results are reused.
set -euo pipefail
data="$1"
out=runs/results

noise=()
for condition in telephone:3400 reverb:0.5 babble:10 white:10 clicks:6 mp3:16 clipping:0.2 hum:0; do
    noise+=(--noise "$condition")
done
models=()
for model in stdp stdp:k-means stdp:untrained stdp:no-network stdp:paper lif lif:twin lif:binary lif:windows \
    svm svm:matched svm:paper cnn probe; do
    models+=(--model "$model")
done

emospike eval "$data/ravdess" --folds 6 "${models[@]}" "${noise[@]}" --out "$out/ravdess"
emospike eval "$data/ravdess" --folds 6 --from pretrained-speech --out "$out/ravdess-from-pretrained"
emospike eval "$data/cremad.zip" --folds 5 --model stdp --model lif --out "$out/cremad"
emospike cross-eval "$data/ravdess" "$data/emodb" "${models[@]}" --out "$out/across-corpora"
for model in stdp stdp:k-means lif lif:twin; do
    emospike train "$data/fer2013.zip" --model "$model" --out "$out/fer2013-${model/:/-}" --resume
    emospike train "$data/ferplus_votes.csv" --model "$model" --out "$out/ferplus-${model/:/-}" --resume
done
