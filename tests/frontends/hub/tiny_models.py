"""Tiny random models of transformers, saved as folders, and their comparison with a function of ours."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import torch
import transformers

from cinn_ray.formats.formulas import relation_holds
from cinn_ray.graph import reference
from cinn_ray.graph.node import Node, topological
from cinn_ray.symbolic import dims

VOCABULARY = 50
TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "intermediate_size": 24,
    "max_position_embeddings": 32,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 2,
}
GROUPED = TEXT | {"num_key_value_heads": 2, "head_dim": 4}
TWO_KINDS = {"num_hidden_layers": 2, "sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
PAIR = {key: TEXT[key] for key in TEXT if key.endswith(("_id", "vocab_size", "embeddings"))} | {
    "d_model": 16,
    "decoder_start_token_id": 0,
    **{
        f"{side}_{key}": size
        for side in ("encoder", "decoder")
        for key, size in [("layers", 1), ("attention_heads", 2), ("ffn_dim", 24)]
    },
}
T5 = {"vocab_size": VOCABULARY, "d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1, "num_heads": 2}
PATCHES = {key: TEXT[key] for key in ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")}
PATCHES |= {"image_size": 16, "patch_size": 8}
WAVES = {"conv_dim": [8, 8], "conv_stride": [5, 4], "conv_kernel": [10, 4], "num_conv_pos_embedding_groups": 2}
WAVES |= TEXT | {"num_conv_pos_embeddings": 4}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
SETTINGS = {
    "LlamaForCausalLM": GROUPED | {"tie_word_embeddings": True},
    "MistralForCausalLM": GROUPED | {"sliding_window": 3},
    "MixtralForCausalLM": GROUPED | EXPERTS,
    "Qwen2ForCausalLM": GROUPED,
    "Qwen3ForCausalLM": GROUPED,
    "GemmaForCausalLM": GROUPED,
    "Gemma2ForCausalLM": GROUPED | TWO_KINDS,
    "Gemma3ForCausalLM": GROUPED | TWO_KINDS,
    "PhiForCausalLM": TEXT,
    "Phi3ForCausalLM": GROUPED,
    "Olmo2ForCausalLM": GROUPED,
    "GraniteForCausalLM": GROUPED,
    "StableLmForCausalLM": GROUPED | {"partial_rotary_factor": 0.5},
    "Starcoder2ForCausalLM": GROUPED,
    "GPT2LMHeadModel": TEXT,
    "GPTBigCodeForCausalLM": TEXT,
    "GPTJForCausalLM": TEXT | {"rotary_dim": 2},
    "GPTNeoForCausalLM": TEXT | {"attention_types": [[["local"], 1]], "num_layers": 1, "window_size": 3},
    "GPTNeoXForCausalLM": TEXT | {"rotary_pct": 0.5},
    "OPTForCausalLM": TEXT | {"ffn_dim": 24, "word_embed_proj_dim": 8},
    "BloomForCausalLM": TEXT,
    "FalconForCausalLM": TEXT,
    "GPT2ForSequenceClassification": TEXT,
    "BertForMaskedLM": TEXT,
    "BertModel": TEXT,
    "DistilBertForQuestionAnswering": TEXT | {"hidden_dim": 24},
    "RobertaForSequenceClassification": TEXT,
    "XLMRobertaForTokenClassification": TEXT,
    "MPNetModel": TEXT,
    "AlbertModel": TEXT | {"embedding_size": 8},
    "ElectraForPreTraining": TEXT | {"embedding_size": 8},
    "DebertaV2Model": TEXT | {"relative_attention": True, "position_buckets": 8, "pos_att_type": ["p2c", "c2p"]},
    "ModernBertForMaskedLM": TEXT
    | {"num_hidden_layers": 2, "local_attention": 4, "cls_token_id": 0, "sep_token_id": 2},
    "NomicBertModel": TEXT,
    "T5EncoderModel": T5,
    "T5ForConditionalGeneration": T5,
    "MT5ForConditionalGeneration": T5,
    "BartForConditionalGeneration": PAIR,
    "BartModel": PAIR,
    "MarianMTModel": PAIR,
    "M2M100ForConditionalGeneration": PAIR,
    "PegasusForConditionalGeneration": PAIR,
    "WhisperForConditionalGeneration": PAIR | {"num_mel_bins": 6, "max_source_positions": 10},
    "VisionEncoderDecoderModel": {
        "encoder": PATCHES | {"model_type": "vit"},
        "decoder": PAIR | {"model_type": "trocr", "is_decoder": True, "add_cross_attention": True},
    },
    "ViTForImageClassification": PATCHES,
    "DeiTModel": PATCHES,
    "Dinov2Model": PATCHES,
    "ResNetForImageClassification": STAGES | {"embedding_size": 8},
    "ConvNextForImageClassification": STAGES | {"num_stages": 2, "image_size": 16},
    "MobileNetV2ForImageClassification": {"depth_multiplier": 0.1, "image_size": 32},
    "SwinModel": {"image_size": 16, "patch_size": 2, "embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 4},
    "CLIPModel": {"text_config": TEXT, "vision_config": PATCHES, "projection_dim": 8},
    "Wav2Vec2ForCTC": WAVES,
    "HubertModel": WAVES,
    "ASTForAudioClassification": PATCHES | {"num_mel_bins": 16, "max_length": 24},
}


def make(architecture, seed=0, **changes):
    """Return a model in which every parameter is random, so that no bias or scale is neutral."""
    model_class = getattr(transformers, architecture)
    torch.manual_seed(seed)
    model = model_class(model_class.config_class(**deepcopy(SETTINGS.get(architecture, TEXT)) | changes)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.2 * torch.randn_like(parameter))
    return model


def by_reference(source):
    """Return the graph's inputs, and a function that checks its requirements and computes it without any kernel."""
    graph = source.graph(source.value)
    assert not graph.partitions, [partition.ops for partition in graph.partitions]

    def run(feeds):
        readers = {"input": feeds.__getitem__, "weight": source.read, "literal": graph.literals.__getitem__}
        outputs = list(graph.outputs.values())
        values = {node: readers[node.op](node.name) for node in topological(outputs) if node.op in readers}
        shapes = (zip(node.shape, feeds[name].shape, strict=True) for name, node in graph.inputs.items())
        sizes = {dim: size for shape in shapes for dim, size in shape if dims.is_symbol(dim)}
        for each in graph.constraints.requirements:
            assert relation_holds(each.relation, *dims.evaluate_dims([each.left, each.right], sizes)), each.message
        for node in topological(outputs):
            if node not in values:
                values[node] = _middle(node, values, sizes)
        return {name: values[node] for name, node in graph.outputs.items()}

    return {
        name: (node.dtype, [it if dims.is_static(it) else it.name for it in node.shape])
        for name, node in graph.inputs.items()
    }, run


def _middle(node, values, sizes):
    """Return the middle of one op's bounds. Those of a whole model are too wide to tell anything."""
    operands = {it: it if it.op == "const" else Node("input", (), it.dtype, it.shape) for it in node.inputs}
    alone = replace(node, inputs=tuple(operands[it] for it in node.inputs))
    (found,) = reference.evaluate([alone], {stub: values[it] for it, stub in operands.items()}, sizes)
    with np.errstate(all="ignore"):
        middle = np.float64(found.low) / 2 + np.float64(found.high) / 2 if node.dtype.is_float else found.low
        return np.where(np.isinf(found.low), found.high, middle).astype(node.dtype.numpy)


def random_feeds(inputs, sizes):
    """Return a value for each input. The last row of a batch is padded."""
    random, feeds = np.random.default_rng(0), {}
    for name, (dtype, named) in inputs.items():
        shape = [sizes.get(size, size) for size in named]
        if name == "attention_mask":
            feeds[name] = np.ones(shape, np.int64)
            if shape[0] > 1:
                feeds[name][-1, shape[1] * 2 // 3 + 1 :] = 0
        elif dtype == "int64":
            feeds[name] = random.integers(*((0, 2) if name == "token_type_ids" else (3, VOCABULARY)), shape)
            if name == "input_ids":
                feeds[name][:, -1] = TEXT["eos_token_id"]
        else:
            feeds[name] = random.standard_normal(shape, np.float32)
    return feeds


def eager(model, feeds):
    with torch.no_grad():
        outputs = model(**{name: torch.from_numpy(np.asarray(value)) for name, value in feeds.items()})
    return {name: value.numpy() for name, value in outputs.items() if isinstance(value, torch.Tensor)}


def assert_close(found, expected):
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


def assert_like_transformers(model, inputs, run, **sizes):
    """Compare a call with sizes of 1 and one with larger sizes. A decoder takes its tokens in several calls."""
    for batch, length in ((1, 1), (2, 9)):
        given = {"batch": batch, "images": batch, "encoder_sequence": length, "samples": 100 * length, "past": 0}
        given |= {"height": 16 * (1 + length // 4), "width": 16 * batch, "frames": 10 * length}
        is_decoder = any(name.startswith("past_key_values.") for name in inputs)
        assert is_decoder == model.can_generate()
        count = 9 if is_decoder else length
        feeds = random_feeds(inputs, given | {"sequence": count, "total": count} | sizes)
        if is_decoder:
            _assert_decodes(model, run, feeds, steps=(1, 4, 1, 3) if batch == 1 else (5, 1, 3))
            continue
        found, expected = run(feeds), eager(model, feeds)
        assert list(found) == list(expected)
        for name in expected:
            assert_close(found[name], expected[name])


def _assert_decodes(model, run, feeds, steps):
    cache = {name: feeds.pop(name) for name in list(feeds) if name.startswith("past_key_values.")}
    tokens = "decoder_input_ids" if "decoder_input_ids" in feeds else "input_ids"
    if tokens == "input_ids":  # Decoders are padded on the left.
        feeds["attention_mask"] = feeds["attention_mask"][:, ::-1].copy()
    counts = feeds["attention_mask"] if tokens == "input_ids" else np.ones_like(feeds[tokens])
    if "position_ids" in feeds:
        feeds["position_ids"] = np.maximum(counts.cumsum(1) - 1, 0)
    expected, start, logits = eager(model, feeds)["logits"], 0, []
    for step in steps:
        part = {name: feeds[name][:, start : start + step] for name in (tokens, "position_ids") if name in feeds}
        start += step
        if tokens == "input_ids":
            part["attention_mask"] = counts[:, :start]
        found = run(feeds | part | cache)
        cache = {name: found[name.replace("past_key_values", "present")].astype(np.float32) for name in cache}
        logits.append(found["logits"])
    assert_close(np.concatenate(logits, 1)[counts == 1], expected[counts == 1])
