import subprocess
import sys


def test_bindsnet_packages_import_in_any_order_after_ours():
    script = "import emospike.snn; from bindsnet.learning import PostPre; from bindsnet.models import TwoLayerNetwork"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_bindsnet_subpackages_are_imported_lazily():
    script = """
import sys, emospike.snn.diehl_cook
assert not {"cv2", "torchvision", "matplotlib", "sklearn"} & set(sys.modules)
import bindsnet
assert bindsnet.encoding.poisson and bindsnet.ROOT_DIR
from bindsnet import *
assert datasets.MNIST and "pipeline" in dir(bindsnet)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
