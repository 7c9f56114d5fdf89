// Our additions to Studio's web page. `web_viewer.py` is the server's half.
//
// Studio's client is compiled, so this script works through the requests and WebSockets that the
// client opens.
(() => {
  "use strict";

  const DELTA_TAG = "diff";
  const TOKEN_HEADER = "X-Batchstudio-Token";
  const AT_REST_AFTER_MS = 1000;
  // The server takes a page that is silent for a second to be hidden.
  const INPUT_AT_REST_MS = 200;

  const equal = (a, b) => a.length === b.length && a.every((byte, index) => byte === b[index]);

  // Turns the server's deltas back into whole states, before Studio's own listener sees them.
  function restoreStates(socket) {
    let state = new Uint8Array(0);
    socket.addEventListener("message", (event) => {
      if (typeof event.data === "string") return;
      const message = new Uint8Array(event.data);
      if (String.fromCharCode(...message.subarray(0, DELTA_TAG.length)) === DELTA_TAG) {
        const changes = message.subarray(DELTA_TAG.length);
        for (let index = 0; index < changes.length; index++) state[index] ^= changes[index];
      } else {
        state = message;
      }
      Object.defineProperty(event, "data", { value: state.buffer });
    });
  }

  // Studio sends the input with every frame. This thins it out once it has stopped changing.
  // Repeats are not dropped at once, because two equal turns of the wheel are equal messages.
  function thinInput(socket) {
    const send = socket.send.bind(socket);
    let [last, changedAt, sentAt] = [new Uint8Array(0), 0, 0];
    socket.send = (message) => {
      if (typeof message !== "string") {
        const now = performance.now();
        if (!equal(message, last)) {
          [last, changedAt] = [message.slice(), now];
        } else if (now - changedAt > AT_REST_AFTER_MS && now - sentAt < INPUT_AT_REST_MS) {
          return;
        }
        sentAt = now;
      }
      send(message);
    };
  }

  // Studio has panels for one tab only. Each other tab says so, and offers to take them over.
  const sockets = {};
  let role = "";
  const notice = document.createElement("div");
  const text = document.createElement("span");
  const button = document.createElement("button");
  notice.id = "watching";
  notice.hidden = true;
  notice.style.cssText =
    "position:fixed;top:0;left:0;right:0;padding:10px 16px;text-align:center;" +
    "background:#8c4d05;color:#fff;font:15px/1.8 system-ui,sans-serif";
  button.textContent = "Take control";
  button.style.cssText = "margin-left:12px;padding:0 12px;font:inherit;cursor:pointer";
  button.onclick = () => sockets["/state"].send("force_control");
  notice.append(text, button);
  document.body.append(notice);

  function updateNotice() {
    const isLive = (path) => sockets[path]?.readyState <= WebSocket.OPEN;
    notice.hidden = !role || !isLive("/state") || isLive("/ui");
    text.textContent =
      role === "spectator"
        ? "This tab is only watching. Another tab has the panels and controls this simulation."
        : "This tab is only watching, and no tab controls this simulation.";
  }

  function followRole(socket) {
    socket.addEventListener("message", ({ data }) => {
      const roster = typeof data === "string" && /^viewers=\d+;role=(\w+)/.exec(data);
      if (roster) {
        role = roster[1];
        updateNotice();
      }
    });
  }

  // A watching tab would have a camera of its own, which starts close to the first env.
  const page = new URL(location.href);
  if (!page.searchParams.has("camera")) {
    page.searchParams.set("camera", "follow");
    history.replaceState(null, "", page);
  }

  // The server wants the token with every request. In a header it is no part of a file's address,
  // so the browser's cache still serves the next viewer, which has another token.
  const token = page.searchParams.get("token");
  const plainFetch = window.fetch;
  window.fetch = (address, options) =>
    plainFetch(address, { ...options, headers: { ...options?.headers, [TOKEN_HEADER]: token } });
  window.XMLHttpRequest = class extends XMLHttpRequest {
    open(...given) {
      super.open(...given);
      this.setRequestHeader(TOKEN_HEADER, token);
    }
  };
  try {
    // The server's refusal page looks here, for a tab that was opened with no token.
    localStorage.setItem("batchstudio-token", token);
  } catch {
    // The user has turned storage off. This tab works all the same.
  }

  window.WebSocket = class extends WebSocket {
    constructor(address, ...rest) {
      const url = new URL(address);
      if (url.pathname === "/state") url.searchParams.set("deltas", "1");
      url.searchParams.set("token", token);
      super(url, ...rest);
      sockets[url.pathname] = this;
      this.addEventListener("close", updateNotice);
      if (url.pathname === "/ui") thinInput(this);
      if (url.pathname === "/state") {
        restoreStates(this);
        followRole(this);
      }
    }
  };
})();
