"""Compare two models on your own recordings: python own_data.py FOLDER_OR_MANIFEST"""

import sys

import emospike

data = emospike.load_dataset(sys.argv[1] if len(sys.argv) > 1 else "demo-faces")
for entry in data.skipped:
    print("skipped", entry["path"], entry["reason"])

study = emospike.evaluate(data, ["stdp", "svm"], folds=2)
print(study.table[["model", "protocol", "uar", "war", "n_test"]])
print(*study.notes, sep="\n")
