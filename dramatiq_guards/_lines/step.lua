-- All that a process has to tell and to take, in one round trip. See Step in __init__.py.
local request = require('request')

local input = request.input

-- Returns whether anything waits for the key.
local function wake(key)
  local prefix = request.line_prefix
  local found = redis.call('EXISTS', prefix .. 'line:' .. key, prefix .. 'booking:' .. key, prefix .. 'order:' .. key)
  if found > 0 then require('lines').wake(key) end
  return found > 0
end

local function finish(ending)
  local result, circuit = {}, ending.circuit
  for _, key in ipairs(ending.locks or {}) do
    if not require('holders').finish(key, ending.token, wake(key)) then result.lost = key end
    if string.find(key, '^unique:') then require('collapsing').on_finish(key, ending) end
  end
  if circuit then require('circuit_counts').finish(circuit, ending, result, wake(circuit.key)) end
  -- The first request may have freed the lock.
  if request.repeated then result.lost = nil end
  return result
end

local answer = request.once(function()
  local finished, is_repeatable = {}, true
  for index, ending in ipairs(input.endings or {}) do
    finished[index] = finish(ending)
    -- A failure must not count twice, and a probe may close its circuit.
    is_repeatable = is_repeatable and ending.ended_as ~= 'failure' and not ending.probe
  end
  if input.done or input.returned or input.aside then
    local grants = require('grants')
    for _, done in ipairs(input.done or {}) do grants.acknowledge(done) end
    for _, token in ipairs(input.returned or {}) do grants.give_back(token) end
    for _, token in ipairs(input.aside or {}) do grants.give_back(token, true) end
  end
  local result = {finished = request.list(finished)}
  if not input.tokens then return result, is_repeatable end
  result.taken = request.list(require('taking').take(input.addresses, input.priorities, input.tokens))
  local timers = require('timers')
  timers.save()
  result.due_in = {}
  for index, address in ipairs(input.addresses) do result.due_in[index] = timers.first(address) - request.now end
  return result, is_repeatable and not result.taken
end)

if not input.tokens then return answer end

-- JSON could not carry the messages. A repeated request finds them by its tokens too.
local names = {}
for _, name in ipairs(redis.call('HMGET', require('waiters').TAKEN, unpack(input.tokens))) do
  names[#names + 1] = name or nil
end
return names[1] and {answer, unpack(redis.call('HMGET', require('records').BODIES, unpack(names)))} or answer
