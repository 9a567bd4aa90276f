// The HTTP client of the API.

import { h } from "#web/dom.js";
import { unpack } from "#web/packing.js";
import { queryString } from "#web/state.js";

/** Moves the token from the address bar to storage, so that a link to a view can be shared without it. */
function takeToken() {
  const given = new URLSearchParams(location.search).get("token")?.replaceAll(" ", "+");
  if (given) history.replaceState(null, "", location.pathname + location.hash);
  try {
    if (given) localStorage.setItem("token", given);
    return localStorage.getItem("token");
  } catch {
    return given; // The browser is set to store nothing.
  }
}

const token = takeToken();
const authorized = () => new Headers(token ? { Authorization: `Bearer ${token}` } : {});
/** @type {string | null} */
let recordingStarted = null;

/** @type {(path: string, query: Query, posted?: object) => Promise<Response>} */
export async function request(path, query, posted) {
  const headers = authorized();
  headers.set("Accept", "application/octet-stream");
  if (posted) headers.set("Content-Type", "application/json");
  // Under the page's own referrer policy a POST's Origin would be "null", which the server refuses.
  /** @type {RequestInit} */
  const post = { method: "POST", body: JSON.stringify(posted), referrerPolicy: "same-origin" };
  const how = { headers, ...(posted && post) };
  const response = await fetch(`${path}?${queryString(query)}`, how).catch(() => {
    throw new Error(
      "ebpfprof is no longer running.\nOpen its recording again with: ebpfprof serve FILE",
    );
  });
  if (!response.ok) throw new Error(await response.text());
  return response;
}

/** @type {Ask} */
export async function fetchDocument(name, query = {}) {
  const response = await request(`api/${name}`, query);
  // The next run is likely to get the same port. Its answers must not mix with this one's.
  const started = response.headers.get("Recording-Started") ?? recordingStarted;
  if (started !== (recordingStarted ??= started)) {
    location.reload();
    throw new Error("This address now serves another recording.");
  }
  return unpack(await response.arrayBuffer());
}

/** @param {string} page an id that the server should stop waiting for; works while unloading */
export function unfollow(page) {
  const how = { headers: authorized(), keepalive: true };
  fetch(`api/progress?${queryString({ left: page })}`, how).catch(() => {});
}

/** @type {(format: string, query: Query) => Promise<void>} */
export async function download(format, query) {
  const response = await request(`export/${format}`, query);
  const name = response.headers.get("Content-Disposition")?.split('"')[1];
  const href = URL.createObjectURL(await response.blob());
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
