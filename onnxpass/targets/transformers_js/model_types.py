"""The model types that transformers.js has for each task. A test compares them with the library's own."""

RELEASE = "4.3"

MODEL_TYPES = {
    "audio-classification": """audio-spectrogram-transformer hubert unispeech unispeech-sat wav2vec2
        wav2vec2-bert wavlm""",
    "automatic-speech-recognition": """cohere_asr hubert lite-whisper moonshine parakeet_ctc speecht5
        unispeech unispeech-sat wav2vec2 wav2vec2-bert wavlm whisper""",
    "depth-estimation": """chmv2 depth_anything depth_pro dpt glpn metric3d metric3dv2 sapiens""",
    "fill-mask": """albert bert camembert convbert deberta deberta-v2 distilbert electra esm eurobert
        mobilebert modernbert mpnet neobert roberta roformer squeezebert xlm xlm-roberta""",
    "image-classification": """beit convnext convnextv2 deit dinov2 dinov2_with_registers efficientnet
        fastvit hiera ijepa mobilenet_v1 mobilenet_v2 mobilenet_v3 mobilenet_v4 mobilevit mobilevitv2 pvt
        resnet segformer swin vit vit_msn""",
    "image-text-to-text": """florence2 gemma3 gemma3n gemma4 glm_ocr idefics3 lfm2_vl lfm3_vl lighton_ocr
        llava llava_onevision llava_qwen2 mistral3 moondream1 paligemma qwen2_5_vl qwen2_vl qwen3_5
        qwen3_5_moe qwen3_vl qwen3_vl_moe smolvlm vision-encoder-decoder""",
    "object-detection": """d_fine detr rf_detr rt_detr rt_detr_v2 table-transformer yolos""",
    "question-answering": """albert bert camembert convbert deberta deberta-v2 distilbert electra
        mobilebert mpnet neobert roberta roformer squeezebert xlm xlm-roberta""",
    "semantic-segmentation": """mobilenet_v1 mobilenet_v2 mobilenet_v3 mobilenet_v4 sapiens segformer
        swin""",
    "text-classification": """albert bart bert camembert convbert deberta deberta-v2 distilbert electra
        esm eurobert mbart mobilebert modernbert mpnet neobert roberta roformer squeezebert xlm
        xlm-roberta""",
    "text-generation": """afmoe apertus arcee bloom codegen cohere cohere2 deepseek_v3 deepseek_v4
        ernie4_5 exaone falcon falcon_h1 gemma gemma2 gemma3 gemma3_text gemma3n gemma4 glm glm_moe_dsa
        gpt2 gpt_bigcode gpt_neo gpt_neox gpt_oss gptj granite granitemoehybrid helium hrm_text
        hunyuan_v1_dense jais lfm2 lfm2_moe lfm3 llama llama4_text mbart ministral ministral3 mistral
        mistral4 mobilellm modernbert-decoder mpt nanochat nemotron_h olmo olmo2 olmo3 olmo_hybrid openelm
        opt phi phi3 phi3_v qwen2 qwen2_5_vl qwen2_moe qwen2_vl qwen3 qwen3_5 qwen3_5_moe qwen3_5_text
        qwen3_moe qwen3_next qwen3_vl qwen3_vl_moe smollm3 solar_open stablelm starcoder2 trocr vaultgemma
        youtu zaya""",
    "text2text-generation": """bart blenderbot blenderbot-small longt5 m2m_100 marian mbart mt5 t5""",
    "token-classification": """bert camembert convbert deberta deberta-v2 distilbert electra esm eurobert
        modernbert mpnet neobert openai_privacy_filter roberta roformer xlm xlm-roberta""",
    "zero-shot-image-classification": """chinese_clip clip jina_clip siglip""",
}
# It takes features from any other type, as one file. For these it wants several.
IN_SEVERAL_FILES = """bart blenderbot blenderbot-small cohere_asr dac edgetam embedding_gemma2 florence2
    gemma3 gemma3n gemma4 glm_ocr granite_speech idefics3 lfm2_vl lfm3_vl lighton_ocr lite-whisper llava
    llava_onevision llava_qwen2 longt5 m2m_100 marian mbart mimi mistral3 moondream1 moonshine mt5
    multi_modality musicgen paligemma phi3_v qwen2_5_vl qwen2_vl qwen3_5 qwen3_5_moe qwen3_vl qwen3_vl_moe
    sam sam2 sam3_tracker smolvlm snac speecht5 supertonic t5 ultravox vision-encoder-decoder voxtral
    voxtral_realtime whisper"""


def has_model_type(task: str, model_type: str) -> bool:
    """Whether transformers.js loads a model of this type, from the files of an export for this task."""
    if task == "feature-extraction":
        return model_type not in IN_SEVERAL_FILES.split()
    if task == "text-generation" and model_type in ("mbart", "trocr"):
        return False  # It has these decoders, but starts no cache for them without an encoder.
    return model_type in MODEL_TYPES.get(task, "").split()
