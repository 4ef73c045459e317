"""Models as people ship them, each made by its usual tool on first use and then kept under `build/models`."""

import functools
import importlib
import shutil
import sys

import numpy as np
from pretrained import EXPORTS, MODELS, image

# Each engine's process imports this file, so it must not import an engine itself.
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LONG = 2048
"""The positions of the lengthened MiniLM."""


def kept(folder_name, file_name="model.onnx"):
    """Turn a function that writes a model at a path into one that gives the path, and writes it if it is missing."""

    def decorate(write):
        @functools.wraps(write)
        def path():
            folder, unfinished = EXPORTS / folder_name, EXPORTS / f"{folder_name}.unfinished"
            if not folder.exists():
                print(f"making {folder_name}", file=sys.stderr, flush=True)
                shutil.rmtree(unfinished, ignore_errors=True)
                unfinished.mkdir(parents=True)
                write(unfinished / file_name)
                unfinished.rename(folder)
            return folder / file_name

        return path

    return decorate


def minilm_8_bits():
    """The published file, with dynamic quantisation."""
    from huggingface_hub import hf_hub_download

    return hf_hub_download(MODELS["MiniLM"].published, "onnx/model_quantized.onnx")


@kept("minilm-f16")
def minilm_f16(path):
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(MODELS["MiniLM"].onnx()), keep_io_types=True), path)


@kept("minilm-optimised")
def minilm_optimised(path):
    from onnxruntime.transformers.optimizer import optimize_model

    model = optimize_model(str(MODELS["MiniLM"].onnx()), "bert", num_heads=12, hidden_size=384)
    assert model.get_fused_operator_statistics()["Attention"] == 6, "the optimiser left an attention unfused"
    model.save_model_to_file(str(path))


@kept("minilm-long")
def minilm_long(path):
    """MiniLM with its table of 512 positions repeated, so that it has the same work to do over more of them."""
    import onnx
    from onnx import numpy_helper

    model = onnx.load(MODELS["MiniLM"].onnx())
    constants = [x.t for node in model.graph.node if node.op_type == "Constant" for x in node.attribute]
    for tensor in *model.graph.initializer, *constants:
        if tensor.name.endswith("position_embeddings.weight"):
            longer = np.tile(numpy_helper.to_array(tensor), (LONG // 512, 1))
        elif tensor.dims == [1, 512]:  # the positions' indices
            longer = np.arange(LONG)[None]
        else:
            continue
        tensor.CopyFrom(numpy_helper.from_array(longer, tensor.name))
    onnx.save(model, path)


def _quantize_static(source, path, calibration):
    from onnxruntime.quantization import CalibrationDataReader, QuantFormat, QuantType, quantize_static

    remaining = iter(calibration)

    class Reader(CalibrationDataReader):
        def get_next(self):
            return next(remaining, None)

    # With its default of s8 activations, ONNX Runtime on x86 takes over half as long again. Our time is the same.
    settings = {"quant_format": QuantFormat.QDQ, "per_channel": True, "activation_type": QuantType.QUInt8}
    quantize_static(source, path, Reader(), **settings)


@kept("resnet-50-qdq")
def resnet_qdq(path):
    _quantize_static(MODELS["ResNet-50"].onnx(), path, [image()])


def saturating_inputs():
    """Inputs of `saturating_convolution` that reach both ends of their range."""
    x = np.ones((1, 64, 8, 8), np.float32)
    x[0, :, 0, 0] = 0
    return {"x": x}


@kept("saturating-convolution")
def saturating_convolution(path):
    """A convolution with weights of 1, quantised as ResNet-50 is. Two of its products overflow a sum in 16 bits."""
    import onnx.parser

    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 18]>
        convolution (float[1, 64, 8, 8] x) => (float[1, 64, 6, 6] y) { y = Conv(x, w) }
    """)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((64, 64, 3, 3), np.float32), "w"))
    _quantize_static(model, path, [saturating_inputs()])


def _chat_example():
    sys.path.append(str(EXPORTS.parent.parent / "examples"))
    return importlib.import_module("chat")


@kept("smollm2")
def smollm2(path):
    _chat_example().export(path)


@kept("smollm2-4-bits")
def smollm2_4_bits(path):
    import onnx

    _chat_example().quantize(smollm2(), path)
    nodes = onnx.load(path, load_external_data=False).graph.node
    assert sum(node.op_type == "MatMulNBits" for node in nodes) == 30 * 7 + 1, "a product's weights are still in f32"


@kept("smollm2-4-bits-f32-activations")
def smollm2_4_bits_f32_activations(path):
    """The same 4-bit weights, in products that do not round their inputs."""
    _chat_example().quantize(smollm2(), path, accuracy_level=1)


@kept("smollm2-q4_0", "model.gguf")
def smollm2_gguf(path):
    """For llama.cpp, with every matrix in Q4_0. It has no tokenizer, since llama-bench makes up its tokens."""
    import gguf
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_0)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names, q4_0 = (
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers),
        gguf.GGMLQuantizationType.Q4_0,
    )
    for name, tensor in model.state_dict().items():
        weights, their_name = tensor.numpy(), names.get_name(name, try_suffixes=[".weight"])
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring features, where transformers pairs the two halves of a head.
            halves = weights.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
            weights = halves.swapaxes(1, 2).reshape(weights.shape)
        if weights.ndim == 2:
            writer.add_tensor(their_name, gguf.quantize(weights, q4_0), raw_dtype=q4_0)
        else:
            writer.add_tensor(their_name, weights)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
