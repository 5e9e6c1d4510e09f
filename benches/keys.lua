-- For wrk: spreads requests over as many API keys as the first argument says.
local requests = {}

function init(arguments)
  for key = 1, tonumber(arguments[1]) do
    requests[key] = wrk.format(nil, nil, { ["x-api-key"] = "user-" .. key })
  end
end

function request()
  return requests[math.random(#requests)]
end
