"""Model types of transformers 5.27.1, as tools/survey_models.py found them. It writes this file."""

#: Each parameter came back after quantizing.
LOADED = frozenset(
    """
    afmoe albert apertus apertus1p5_text arcee aria aria_text audioflamingo3 axk1 axk2 aya_vision bamba bart beam beit
    bert bert-generation big_bird bigbird_pegasus biogpt bitnet blenderbot blenderbot-small bloom camembert canary clip
    codegen cohere cohere2 cohere2_moe cohere2_vision cohere_asr convbert cosmos3_omni cpmant ctrl cwm data2vec-text
    deberta deberta-v2 deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4 deepseek_vl deepseek_vl_hybrid deit dia
    diffllama distilbert doge dots1 electra encoder-decoder ergo ernie ernie4_5 ernie4_5_moe esm esmc eurobert evolla
    exaone exaone4 exaone4_5 exaone_moe falcon falcon_h1 falcon_mamba flaubert flex_olmo flint fnet fsmt funnel fuyu
    gemma gemma2 gemma3 gemma3_text gemma3n_text gemma4 gemma4_text gemma4_unified gemma4_unified_text git glm glm4
    glm46v glm4_moe glm4_moe_lite glm4v glm4v_moe glm_moe_dsa glm_ocr glmasr glmga got_ocr2 gpt_bigcode gpt_neo gpt_neox
    gpt_neox_japanese gpt_oss gptj granite granite_docling granite_speech granite_speech_plus granite_swa granitemoe
    granitemoe_swa granitemoehybrid granitemoeshared helium hubert hunyuan_v1_dense hunyuan_v1_moe hy_v3 hy_v4 hy_v4_vl
    hyperclovax hyperclovax_vision_v2 ibert idefics idefics2 idefics3 inkling_text internlm3 internvl iquestcoder jais2
    jamba jetmoe kimi_k25 kolibri1 kosmos-2 kosmos-2.5 laguna layoutlm led lfm2 lfm2_moe lfm2_vl lfm3 lfm3_vl
    lighton_ocr llama llava llava_next llava_next_video llava_onevision llava_onevision1_5 longcat_flash longformer
    longt5 m2m_100 mamba mamba2 marian mbart megatron-bert mellum mimo_v2_flash minicpm3 minicpm5_moe minicpm_ocr
    minicpmv4_6 minicpmv4_7 minimax minimax_m2 minimax_m3_vl_text ministral ministral3 mistral mistral3 mistral4 mixtral
    mllama mobilebert modernbert modernbert-decoder modernvbert moonshine moshi moss_transcribe_diarize mpnet mpt mra
    mt5 muse_glimmer musicflamingo mvp nanochat nemotron nemotron_h nllb-moe nystromformer olmo olmo2 olmo3 olmoe
    omniasr opt ovis2 paddleocr_vl paligemma pegasus pegasus_x persimmon phi phi3 phimoe pi0 pi05 pix2struct plbart
    pop2piano pp_chart2table pp_formulanet prophetnet qwen2 qwen2_5_omni_thinker qwen2_5_vl qwen2_audio qwen2_moe
    qwen2_vl qwen3 qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_asr qwen3_moe qwen3_next
    qwen3_omni_moe_thinker qwen3_vl qwen3_vl_moe qwen4 qwen4_moe qwen4_moe_text qwen4_text recurrent_gemma rembert
    roberta roberta-prelayernorm roc_bert roformer rwkv sarvam_mla seed_oss siglip siglip2 smollm3 smolvlm solar_open
    speech-encoder-decoder speech_to_text speecht5 stablelm starcoder2 switch_transformers t5 t5gemma2 tapas trocr udop
    ultrabert ultravbert umt5 vaultgemma video_llama_3 video_llava vipllava vision-encoder-decoder vit voxtral
    voxtral_realtime wav2vec2 wavlm whisper xglm xlm xlm-roberta xlm-roberta-xl xlstm xmod yoso youtu zamba zamba2 zaya
    """.split()  # noqa: SIM905
)
#: Those of them whose initializers fail on packed weights, or whose layers get other names.
DECODED_ON_LOAD = frozenset(
    """
    axk2 cosmos3_omni deepseek_v4 ergo exaone falcon falcon_mamba gpt_bigcode hy_v3 hy_v4 hy_v4_vl laguna lfm3 lfm3_vl
    mamba mamba2 minicpm5_moe modernbert modernbert-decoder nanochat recurrent_gemma rwkv xlstm zamba zamba2
    """.split()  # noqa: SIM905
)
