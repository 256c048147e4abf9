"""Operations on decoded samples: voice activity, utterances, event simulation, face detection and noise."""
