"""Generate text from a model folder with the library that its users would load it with.

    python benchmarks/language_loaders.py optimum|genai|transformers.js FOLDER [PROMPT]

Each needs its own library: optimum-onnx, onnxruntime-genai, or @huggingface/transformers in ./node_modules.
"""

import subprocess
import sys
from pathlib import Path

TOKENS = 24
SCRIPT = """
import { env, pipeline } from "@huggingface/transformers";
const [parent, name, prompt, tokens] = process.argv.slice(1);
Object.assign(env, { localModelPath: parent, allowRemoteModels: false });
const generate = await pipeline("text-generation", name);
console.log((await generate(prompt, { max_new_tokens: Number(tokens), do_sample: false }))[0].generated_text);
"""


def with_optimum(folder: Path, prompt: str) -> str:
    from optimum.onnxruntime import ORTModelForCausalLM
    from transformers import AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(folder), ORTModelForCausalLM.from_pretrained(folder)
    tokens = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=TOKENS, do_sample=False)
    return tokenizer.decode(tokens[0])


def with_genai(folder: Path, prompt: str) -> str:
    import onnxruntime_genai as genai

    model = genai.Model(str(folder))
    tokenizer, settings = genai.Tokenizer(model), genai.GeneratorParams(model)
    tokens = tokenizer.encode(prompt)
    settings.set_search_options(max_length=len(tokens) + TOKENS, do_sample=False)
    generator = genai.Generator(model, settings)
    generator.append_tokens(tokens)
    while not generator.is_done():
        generator.generate_next_token()
    return tokenizer.decode(generator.get_sequence(0))


def with_transformers_js(folder: Path, prompt: str) -> str:
    arguments = [str(folder.parent), folder.name, prompt, str(TOKENS)]
    return subprocess.check_output(["node", "--input-type=module", "--eval", SCRIPT, *arguments], text=True).strip()


if __name__ == "__main__":
    load = {"optimum": with_optimum, "genai": with_genai, "transformers.js": with_transformers_js}[sys.argv[1]]
    print(load(Path(sys.argv[2]).resolve(), " ".join(sys.argv[3:]) or "The capital of France is"))
