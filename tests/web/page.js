// What `serving.py` calls in the browser. Tensors travel as {type, dims, data}, with their bytes in base64.
import * as ort from '/ort/ort.webgpu.min.mjs';
import * as transformers from '/transformers/transformers.js';

const wasmPaths = {
  mjs: '/ort/ort-wasm-simd-threaded.asyncify.mjs',
  wasm: '/ort/ort-wasm-simd-threaded.asyncify.wasm',
};
Object.assign(ort.env.wasm, { wasmPaths, numThreads: 1 });
Object.assign(transformers.env.backends.onnx.wasm, { wasmPaths, numThreads: 1 });
Object.assign(transformers.env, {
  allowRemoteModels: false,
  allowLocalModels: true,
  localModelPath: '/',
  useBrowserCache: false,
  useWasmCache: false,
});

const ARRAYS = {
  bool: Uint8Array,
  float16: Float16Array,
  float32: Float32Array,
  float64: Float64Array,
  int8: Int8Array,
  int16: Int16Array,
  int32: Int32Array,
  int64: BigInt64Array,
  uint8: Uint8Array,
  uint16: Uint16Array,
  uint32: Uint32Array,
  uint64: BigUint64Array,
};

const mapValues = (object, change) => Object.fromEntries(Object.entries(object).map(([k, v]) => [k, change(v)]));
const decode = (Tensor, { type, dims, data }) =>
  new Tensor(type, new ARRAYS[type](Uint8Array.fromBase64(data).buffer), dims);
const encode = ({ type, dims, data }) => ({
  type,
  dims,
  data: new Uint8Array(data.buffer, data.byteOffset, data.byteLength).toBase64(),
});

// Load a model in onnxruntime-web, and run it on each set of inputs.
async function run(model, samples, device, options) {

  const session = await ort.InferenceSession.create(Uint8Array.fromBase64(model), { executionProviders: [device], ...options });
  try {
    const results = [];
    for (const feeds of samples) {
      results.push(mapValues(await session.run(mapValues(feeds, each => decode(ort.Tensor, each))), encode));
    }
    return results;
  } finally {
    await session.release();
  }
}

// Load a pipeline, and give it to a function with transformers.js and the arguments.
async function withPipeline(action, task, folder, options, ...given) {
  const pipe = await transformers.pipeline(task, folder, options);
  try {
    return await action(pipe, transformers, ...given);
  } finally {
    await pipe.dispose();
  }
}

// Load a folder with an Auto class, and give its outputs for these inputs.
async function forward(autoClass, folder, options, inputs) {
  const model = await transformers[autoClass].from_pretrained(folder, options);
  try {
    return mapValues({ ...(await model(mapValues(inputs, each => decode(transformers.Tensor, each)))) }, encode);
  } finally {
    await model.dispose();
  }
}

// Load a folder with an Auto class and generate greedily. Give the tokens, and the logits of each step.
async function generate(autoClass, folder, options, inputs, settings) {
  const model = await transformers[autoClass].from_pretrained(folder, options);
  const steps = [];
  const step = model.forward.bind(model);
  model.forward = async given => {
    const outputs = await step(given);
    steps.push(outputs.logits.slice(null, -1, null));
    return outputs;
  };
  try {
    const tensors = mapValues(inputs, each => decode(transformers.Tensor, each));
    const tokens = await model.generate({ ...tensors, do_sample: false, eos_token_id: null, ...settings });
    return mapValues({ tokens, logits: transformers.stack(steps, 1) }, encode);
  } finally {
    await model.dispose();
  }
}

export { forward, generate, run, transformers, withPipeline };
