"""Operations that treat each row of the last axis alone: softmax and normalisation, and the losses."""
