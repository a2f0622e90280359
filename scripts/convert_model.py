"""convert_model.py REPOSITORY OUT: writes SmolLM2 as GGUF. llama.cpp's own converter needs PyTorch."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import snapshot_download


def bfloat16_tensors(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    data = path.read_bytes()
    header_end = 8 + int.from_bytes(data[:8], "little")
    for name, entry in json.loads(data[8:header_end]).items():
        if name != "__metadata__":
            start, end = (header_end + offset for offset in entry["data_offsets"])
            widened = np.frombuffer(data[start:end], np.uint16).astype(np.uint32) << 16
            yield name, widened.view(np.float32).reshape(entry["shape"])


def convert(folder: Path, out: str) -> None:
    config = json.loads((folder / "config.json").read_text())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(out, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    ids, special = tokenizer["model"]["vocab"], {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if t in special else gguf.TokenType.NORMAL for t in tokens]
    )
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weights in bfloat16_tensors(folder / "model.safetensors"):
        if count := heads.get(name.split(".")[-2]):
            # llama.cpp rotates neighbouring pairs, where the original rotates the two halves of a head.
            weights = weights.reshape(count, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)
        stored = weights.astype(np.float16) if weights.ndim > 1 else weights
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    wanted = ["config.json", "tokenizer*.json", "model.safetensors"]
    convert(Path(snapshot_download(sys.argv[1], allow_patterns=wanted)), sys.argv[2])
