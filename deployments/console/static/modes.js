// Chat and completion differ in their routes, and in how a chunk carries its tokens.
// A token here is {bytes, logprob, alternatives: [{bytes, logprob}]}.

const ALTERNATIVES = 5;

export const MODES = {
  chat: {
    path: "v1/chat/completions",
    scoring: { logprobs: true, top_logprobs: ALTERNATIVES },
    read: ({ delta, logprobs }) => ({
      text: delta.content ?? "",
      reasoning: delta.reasoning,
      calls: delta.tool_calls,
      tokens: (logprobs?.content ?? []).map(({ bytes, logprob, top_logprobs }) => ({
        bytes,
        logprob,
        alternatives: top_logprobs.map(({ bytes, logprob }) => ({ bytes, logprob })),
      })),
    }),
  },
  completion: {
    path: "v1/completions",
    scoring: { logprobs: ALTERNATIVES },
    read: ({ text, logprobs }) => ({
      text,
      tokens: logprobs.tokens.map((spelling, at) => ({
        bytes: bytesOf(spelling),
        logprob: logprobs.token_logprobs[at],
        alternatives: Object.entries(logprobs.top_logprobs[at]).map(([other, logprob]) => ({
          bytes: bytesOf(other),
          logprob,
        })),
      })),
    }),
  },
};

/** Completions spell part of a character as `bytes:\xe9\xac`. */
function bytesOf(spelling) {
  if (!spelling.startsWith("bytes:\\x")) return [...new TextEncoder().encode(spelling)];
  return spelling.split("\\x").slice(1).map((hex) => parseInt(hex, 16));
}
