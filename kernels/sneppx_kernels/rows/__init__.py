"""Operations that treat each row of the last axis alone: softmax, normalisation and cross entropy."""
