-- For wrk, in scripts/soak. The first argument is "hot" for one key, or a prefix for ever-new keys.
local prefix, sent = nil, 0
statuses = {}

function init(arguments)
  prefix = arguments[1]
end

function request()
  sent = sent + 1
  return wrk.format(nil, nil, { ["x-api-key"] = prefix == "hot" and prefix or prefix .. sent, settle = "1001" })
end

function response(status)
  statuses[status] = (statuses[status] or 0) + 1
end

local threads = {}

function setup(thread)
  threads[#threads + 1] = thread
end

function done(summary)
  for status, count in pairs(threads[1]:get("statuses")) do print("status " .. status .. " " .. count) end
  local errors = summary.errors
  print("unanswered " .. errors.connect + errors.read + errors.write + errors.timeout)
end
