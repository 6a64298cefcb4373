"""Answers requests with Optimum's classes, and prints the answers as JSON."""

import json
import sys
from pathlib import Path

import soundfile
import transformers
from optimum import onnxruntime as optimum

KINDS = {
    "text-classification": optimum.ORTModelForSequenceClassification,
    "token-classification": optimum.ORTModelForTokenClassification,
    "image-classification": optimum.ORTModelForImageClassification,
    "feature-extraction": optimum.ORTModelForFeatureExtraction,
    "text-generation": optimum.ORTModelForCausalLM,
    "text2text-generation": optimum.ORTModelForSeq2SeqLM,
    "automatic-speech-recognition": optimum.ORTModelForSpeechSeq2Seq,
}


def answer(task, folder, input, **options):
    subfolder = "onnx" if Path(folder, "onnx").exists() else ""
    config = transformers.AutoConfig.from_pretrained(folder)
    model = KINDS[task].from_pretrained(folder, config=config, subfolder=subfolder, **options)
    if task == "image-classification":
        processor = transformers.AutoImageProcessor.from_pretrained(folder)
        inputs = processor(transformers.image_utils.load_image(input), return_tensors="pt")
        return config.id2label[int(model(**inputs).logits.argmax())]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(
        input, return_tensors="pt", return_token_type_ids=config.model_type == "bert"
    )
    if task == "automatic-speech-recognition":
        extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
        inputs = extractor(soundfile.read(input)[0], sampling_rate=16000, return_tensors="pt")
        inputs.update(language="en", task="transcribe")
    if task == "feature-extraction":
        return model(**inputs).last_hidden_state[0].mean(0).tolist()
    if task.endswith("classification"):
        best = model(**inputs).logits.argmax(-1)[0]
        return (
            [config.id2label[i] for i in best.tolist()] if best.ndim else config.id2label[int(best)]
        )
    tokens = model.generate(**inputs, max_new_tokens=12)[0]
    return tokenizer.decode(tokens, skip_special_tokens=True).strip()


print(json.dumps([answer(**request) for request in json.loads(sys.argv[1])]))
