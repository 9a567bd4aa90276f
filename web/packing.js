// Decodes the binary documents of ebpfprof/output/dashboard/packing.py.

/**
 * @param {ArrayBuffer} buffer
 * @returns {any}
 */
export function unpack(buffer) {
  const length = new DataView(buffer).getUint32(0, true);
  const text = new TextDecoder().decode(new Uint8Array(buffer, 8, length));

  // Not a reviver, which would be called for each of a hundred thousand names.
  /** @type {(value: any) => any} */
  const restore = (value) => {
    if (Array.isArray(value.$column)) {
      const [type, offset, count] = value.$column;
      return new (type === "int32" ? Int32Array : Float64Array)(buffer, 8 + length + offset, count);
    }
    for (const key of Array.isArray(value) ? value.keys() : Object.keys(value)) {
      if (value[key] && typeof value[key] === "object") value[key] = restore(value[key]);
    }
    return value;
  };
  return restore(JSON.parse(text));
}
