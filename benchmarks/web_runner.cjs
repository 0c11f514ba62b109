// node web_runner.cjs FLOAT QUANTIZED FOLDER: runs the feeds that runtimes.py left in FOLDER, on one WebAssembly thread.
const fs = require("fs");
const ort = require("onnxruntime-web");

const ARRAYS = { float32: Float32Array, int64: BigInt64Array, int32: Int32Array };
// WebAssembly starts on a quick compiler's code, and its hot loops are compiled again meanwhile.
const WARM_UP_MS = 5000;

function tensor({ type, shape, file }) {
  return new ort.Tensor(type, new ARRAYS[type](new Uint8Array(fs.readFileSync(file)).buffer), shape);
}

// The models take turns. Gives each one's processor times, and leaves the last one's outputs in the folder.
async function round(sessions, feeds, folder) {
  const times = sessions.map(() => []);
  for (const [index, feed] of feeds.entries()) {
    let output;
    for (const [which, session] of sessions.entries()) {
      const start = process.cpuUsage();
      output = (await session.run(feed))[session.outputNames[0]];
      const { user, system } = process.cpuUsage(start);
      times[which].push(user + system);
    }
    fs.writeFileSync(`${folder}/${index}.out`, output.data);
  }
  return times;
}

async function main(source, model, folder) {
  ort.env.wasm.numThreads = 1;
  const load = (file) => ort.InferenceSession.create(fs.readFileSync(file), { executionProviders: ["wasm"] });
  const sessions = [await load(source), await load(model)];
  const listed = JSON.parse(fs.readFileSync(`${folder}/feeds.json`));
  const feeds = listed.map((inputs) => Object.fromEntries(inputs.map((input) => [input.name, tensor(input)])));
  const start = performance.now();
  while (performance.now() - start < WARM_UP_MS) await round(sessions, feeds, folder);
  console.log(JSON.stringify(await round(sessions, feeds, folder)));
}

main(...process.argv.slice(2));
