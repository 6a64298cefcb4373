// What trained tensors belong to: the fingerprints of the frozen weights, and the scale of adapters.

interface Origin {
  frozen?: Record<string, string>;
  lora_scale?: number;
}

/** Says why tensors of one origin do not suit a model of the other, if they do not. */
export function originMisfit(checkpoint: string, model: string): string | undefined {
  const trained: Origin = JSON.parse(checkpoint || '{}');
  const own: Origin = JSON.parse(model || '{}');
  if (trained.lora_scale && own.lora_scale && trained.lora_scale !== own.lora_scale) {
    return (
      `its adapters were trained with alpha / rank = ${trained.lora_scale}, but the model has ` +
      `${own.lora_scale}`
    );
  }
  // Version 0.2 stored only the first half of a fingerprint.
  const changed = Object.entries(own.frozen ?? {}).find(([name, fingerprint]) => {
    const other = trained.frozen?.[name] ?? fingerprint;
    return !other.startsWith(fingerprint) && !fingerprint.startsWith(other);
  });
  return changed && `it was trained on another base model, with other values for '${changed[0]}'`;
}
