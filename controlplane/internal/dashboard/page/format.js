// Numbers and times as people read them. Durations are in milliseconds.

export const absent = "–";

export const number = new Intl.NumberFormat("en").format;

export const count = (n, noun) => `${number(n)} ${noun}${n === 1 ? "" : "s"}`;

// millis reads a protobuf Duration, such as "1.5s". An absent one is NaN.
export const millis = (text) => parseFloat(text) * 1000;

export function duration(ms) {
  if (Number.isNaN(ms)) return absent;
  const short = (value) => (value < 10 ? Number(value.toFixed(1)) : Math.round(value));
  if (ms < 999.5) return `${short(ms)} ms`;
  if (ms < 120e3) return `${short(ms / 1e3)} s`;
  if (ms < 7200e3) return `${Math.round(ms / 60e3)} min`;
  if (ms < 172800e3) return `${Math.round(ms / 3600e3)} h`;
  return `${Math.round(ms / 86400e3)} days`;
}

export function ago(ms) {
  if (Number.isNaN(ms)) return absent;
  return ms < 1000 ? "just now" : `${duration(Math.floor(ms / 1000) * 1000)} ago`;
}

export function bytes(n) {
  const power = Math.min(Math.floor(Math.log10(Math.max(n, 1)) / 3), 3);
  return `${(n / 1000 ** power).toFixed(power ? 1 : 0)} ${["B", "kB", "MB", "GB"][power]}`;
}

// clock gives the day only if that is not today.
export function clock(time) {
  const date = new Date(time);
  const day = date.toDateString() === new Date().toDateString() ? "" : `${date.toLocaleDateString([], { month: "short", day: "numeric" })} `;
  return day + date.toLocaleTimeString([], { hour12: false });
}

export const some = (listed, rest) => [listed, rest > 0 && ` and ${number(rest)} more`];

// words turns VERDICT_NOT_READY into "not ready".
export const words = (value) => value.split("_").slice(1).join(" ").toLowerCase();
