"""Register an encoder, and use it by name in any model."""

import numpy as np

import emospike
from emospike.encoders import Encoder, register


@register("lower-face")
class LowerFace(Encoder):
    modality = "faces"
    share: float = 0.5  # a setting

    def __call__(self, sample: np.ndarray) -> np.ndarray:
        return sample[-round(self.share * len(sample)) :]


data = emospike.load_dataset("demo-faces")  # synthetic
held_out = data.subjects == data.subjects[0]
model = emospike.STDPClassifier(encoder=["face-crop", "lower-face"], lower_face__share=0.4)
model.fit(data.samples[~held_out], data.labels[~held_out])
print("accuracy on synthetic faces:", model.score(data.samples[held_out], data.labels[held_out]))
