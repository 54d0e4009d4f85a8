"""Prefill and decoding of SmolLM2 beside llama.cpp, ik_llama.cpp, OpenVINO GenAI, CTranslate2 and Transformers."""
