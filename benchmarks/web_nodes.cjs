// node web_nodes.cjs MODEL...: how many nodes onnxruntime-web runs for each model, once it has folded the constants.
// A model with expanded weights should have as many as its int8 twin, and one more for each table.
const fs = require("fs");
const ort = require("onnxruntime-web");

async function main(files) {
  ort.env.wasm.numThreads = 1;
  ort.env.logLevel = "verbose";
  let log = [];
  const write = fs.writeSync;
  // The runtime writes its log straight to the standard error.
  fs.writeSync = (file, ...rest) => (file === 2 ? log.push(String(rest[0])) : write(file, ...rest));
  for (const file of files) {
    log = [];
    const session = await ort.InferenceSession.create(fs.readFileSync(file), { logSeverityLevel: 0 });
    const nodes = log.join("\n").match(/Number of nodes: (\d+)/)[1];
    process.stdout.write(`${file}: ${nodes} nodes\n`);
    await session.release();
  }
}

main(process.argv.slice(2));
