-- For wrk, in scripts/soak. The first argument is "hot" for one key, or a prefix for ever-new keys.
-- With a second argument, it also counts the admissions in each window.
local prefix, counts_windows, sent = nil, false, 0
statuses = {}
windows = {}

function init(arguments)
  prefix, counts_windows = arguments[1], arguments[2] ~= nil
end

function request()
  sent = sent + 1
  return wrk.format(nil, nil, { ["x-api-key"] = prefix == "hot" and prefix or prefix .. sent, settle = "1001" })
end

function response(status, headers)
  statuses[status] = (statuses[status] or 0) + 1
  if counts_windows and status == 200 then
    local ends = headers["x-ratelimit-reset"]
    windows[ends] = (windows[ends] or 0) + 1
  end
end

local threads = {}

function setup(thread)
  threads[#threads + 1] = thread
end

function done(summary)
  for status, count in pairs(threads[1]:get("statuses")) do print("status " .. status .. " " .. count) end
  for ends, count in pairs(threads[1]:get("windows")) do print("window " .. ends .. " " .. count) end
  local errors = summary.errors
  print("unanswered " .. errors.connect + errors.read + errors.write + errors.timeout)
end
