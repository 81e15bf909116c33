import pytest
import transformers as tf

from kernelgrove.core.workload import load_workload

LAYERS = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
WHISPER = {"d_model": 12, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}


@pytest.mark.parametrize(
    ("kind", "config", "extractor", "shapes"),
    [
        (tf.BertModel, LAYERS, None, {"input_ids": (1, 128)}),
        (tf.ViTModel, {**LAYERS, "image_size": 32}, None, {"pixel_values": (1, 3, 32, 32)}),
        (
            tf.Wav2Vec2ForCTC,
            {**LAYERS, "conv_dim": [4] * 7},
            tf.Wav2Vec2FeatureExtractor,
            {"input_values": (1, 80000)},
        ),
        (
            tf.WhisperForConditionalGeneration,
            WHISPER,
            tf.WhisperFeatureExtractor,
            {"input_features": (1, 80, 3000), "decoder_input_ids": (1, 24)},
        ),
    ],
    ids=["text", "image", "waveform", "spectrogram"],
)
def test_a_saved_model_gets_inputs_that_suit_it_with_the_batch_free(tmp_path, kind, config, extractor, shapes):
    kind(kind.config_class(**config)).save_pretrained(tmp_path)
    if extractor:
        extractor().save_pretrained(tmp_path)
    workload = load_workload(f"hf:{tmp_path}", "cpu")
    timed, sample = workload.calls
    assert {key: tuple(value.shape) for key, value in timed.kwargs.items()} == shapes
    assert all(len(value) > 1 for value in sample.kwargs.values())
    assert workload.unseen
