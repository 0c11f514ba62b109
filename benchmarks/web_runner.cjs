// node web_runner.cjs MODEL FOLDER: runs the feeds that runtimes.py left in FOLDER, on one WebAssembly thread.
const fs = require("fs");
const ort = require("onnxruntime-web");

const ARRAYS = { float32: Float32Array, int64: BigInt64Array, int32: Int32Array };

async function main(model, folder) {
  ort.env.wasm.numThreads = 1;
  const session = await ort.InferenceSession.create(fs.readFileSync(model), { executionProviders: ["wasm"] });
  const seconds = [];
  for (const [index, inputs] of JSON.parse(fs.readFileSync(`${folder}/feeds.json`)).entries()) {
    const feed = {};
    for (const { name, type, shape, file } of inputs) {
      feed[name] = new ort.Tensor(type, new ARRAYS[type](new Uint8Array(fs.readFileSync(file)).buffer), shape);
    }
    const start = performance.now();
    const outputs = await session.run(feed);
    seconds.push((performance.now() - start) / 1000);
    fs.writeFileSync(`${folder}/${index}.out`, outputs[session.outputNames[0]].data);
  }
  console.log(JSON.stringify(seconds));
}

main(...process.argv.slice(2));
