// Answers requests with Transformers.js, and prints the answers as JSON.

import { readFileSync } from "node:fs";
import * as transformers from "@huggingface/transformers";

transformers.env.allowRemoteModels = false;

async function transcribe(folder, path) {
  const model = await transformers.AutoModelForSpeechSeq2Seq.from_pretrained(folder);
  const extractor = await transformers.AutoFeatureExtractor.from_pretrained(folder);
  const tokenizer = await transformers.AutoTokenizer.from_pretrained(folder);
  const samples = new Int16Array(new Uint8Array(readFileSync(path).subarray(44)).buffer);
  const inputs = await extractor(Float32Array.from(samples, (sample) => sample / 32768));
  const tokens = await model.generate({ ...inputs, language: "en", max_new_tokens: 12 });
  return tokenizer.batch_decode(tokens, { skip_special_tokens: true })[0].trim();
}

async function answer({ task, folder, input }) {
  if (task === "automatic-speech-recognition") return transcribe(folder, input);
  const pipe = await transformers.pipeline(task, folder);
  if (task === "feature-extraction") return (await pipe(input, { pooling: "mean" })).tolist()[0];
  if (task === "token-classification")
    return (await pipe(input, { ignore_labels: [] })).map((token) => token.entity);
  if (task.endsWith("classification")) return (await pipe(input))[0].label;
  return (await pipe(input, { max_new_tokens: 12 }))[0].generated_text.trim();
}

const answers = [];
for (const request of JSON.parse(process.argv[2])) answers.push(await answer(request));
console.log(JSON.stringify(answers));
